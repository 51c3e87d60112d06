"""A source tree, and its base."""

import re
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest

from conformance.bugs.records import fixes
from conformance.errors import BadInput
from conformance.patching.edits import Edit
from conformance.probes import renames
from conformance.probes.names import lock_files
from conformance.probes.names.outlines import Sources
from conformance.probes.names.survey import Subject, refusal, survey
from conformance.releases import choice
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Add, ResetPrefixCache, Step
from conformance.trace.read import read_trace
from tests import refactorings, trees
from tests.faults.lookalikes import LOOKALIKES
from tests.harness import COMMAND, NEWEST, as_json, command, command_json, engine_on

CASES = Path(__file__).with_name("cases")
PARENT, RESET = "parallel-sampling-abort-keeps-parent", "forced-reset-fails-on-session"
SEARCH = ("--backend=sim", "--front=sync", "--engine=tensor_parallel_size=1", "--seed=1")
# They preempt, hit within a block, and free blocks late.
BUSY = (
    read_trace(CASES / "hidden-full-pool.toml"),
    shipped_fixtures()["partial-hit-copies-block-being-computed"],
    shipped_fixtures()["victims-block-is-zeroed-under-a-load"],
)


@pytest.fixture
def tree(tmp_path):
    return trees.copy_of(NEWEST, tmp_path / "tree")


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def empty_tree(folder, version):
    (folder / "vllm").mkdir(parents=True)
    (folder / "vllm/__init__.py").touch()
    (folder / "vllm/_version.py").write_text(f"__version__ = version = {version!r}\n")
    return str(folder)


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("0.36.0", "0.36.0"),
        ("0.37.0", "0.37.0"),
        ("0.35.0+precompiled", "0.35.0"),
        ("0.35.0rc2.dev7+g1a2b3c", "0.35.0"),
        ("0.34.1.dev212+g1a2b3c.d20261201.cu129", "0.34.0"),
        ("0.36.1rc1.dev3+g1a2b3c", "0.36.0"),
        ("0.7.4.dev1+g1a2b3c", "0.7.3"),
    ],
)
def test_a_tree_runs_over_its_own_release(tmp_path, version, release):
    chosen = choice.named(empty_tree(tmp_path, version))
    assert (chosen.version, chosen.tree, chosen.tree_version) == (release, tmp_path, version)


def test_a_checkout_goes_by_its_tags(tmp_path):
    empty_tree(tmp_path, "0.7.3")
    trees.git(tmp_path, "init", "-q")
    trees.commit(tmp_path, "release")
    trees.git(tmp_path, "tag", "v0.34.0")
    trees.commit(tmp_path, "change")
    chosen = choice.named(str(tmp_path))
    assert (chosen.version, chosen.tree_version) == ("0.34.0", "0.34.1.dev1")


@pytest.mark.parametrize("version", ["dev", "0.1.dev1+g1a2b3c"])
def test_a_tree_with_no_version_needs_to_be_told(tmp_path, version):
    path = empty_tree(tmp_path, version)
    with pytest.raises(BadInput, match="--assume-version"):
        choice.named(path)
    assert choice.named(path, "0.34.0").version == "0.34.0"
    assert choice.named_pair(path, "0.33.0", None, ("", ""))[0].version == "0.33.0"


@pytest.mark.nightly
@pytest.mark.vllm
def test_a_change_is_judged_against_its_base_and_the_tree_is_left_as_it_was(tree, tmp_path):
    trees.change(tree, *fixes()[RESET].edits, LOOKALIKES[PARENT].edit)
    before = files_in(tree)
    flags = (f"--vllm={tree}", f"--baseline={NEWEST}", "--transitions=10000", "--workers=1")
    status, result = command_json("fuzz", *flags, *SEARCH, cwd=tmp_path)
    (introduced,) = (
        f for f in result["findings"] if not f["known"] and f["status"] != "pre-existing"
    )
    assert (status, result["verdict"], result["fixed"]) == (1, "failed", [RESET])
    assert (introduced["status"], introduced["needs"]) == ("introduced", ["add.n"])
    assert len(result["findings"]) > 1
    assert files_in(tree) == before


@pytest.mark.nightly
@pytest.mark.vllm
def test_a_wrong_line_that_cuts_fixtures_short_has_fixed_none_of_them(tree, tmp_path):
    trees.change(tree, LOOKALIKES["sync-load-overdraws-pool"].edit)
    flags = (f"--vllm={tree}", f"--baseline={NEWEST}", "--workers=1")
    status, result = command_json("fuzz", *flags, *SEARCH, cwd=tmp_path)
    assert (status, result["fixed"]) == (1, [])


@pytest.mark.vllm
def test_what_the_base_has_too_fails_nothing(tree):
    trees.change(tree, *fixes()[RESET].edits)
    flags = (RESET, PARENT, "--backend=sim")
    status, result = command_json("replay", *flags, f"--vllm={tree}", f"--baseline={NEWEST}")
    assert (status, result["verdict"], result["fixed"]) == (0, "passed", [RESET])
    assert [finding["status"] for finding in result["findings"]] == ["pre-existing"]


@pytest.mark.nightly
@pytest.mark.vllm
def test_a_bug_that_comes_back_fails_the_run(tree):
    trees.change(tree, *fixes()[RESET].edits)
    flags = (RESET, PARENT, "--backend=sim")
    status, result = command_json("replay", *flags, f"--vllm={NEWEST}", f"--baseline={tree}")
    assert (status, [f["status"] for f in result["findings"]]) == (
        1,
        ["introduced", "pre-existing"],
    )


@pytest.mark.nightly
@pytest.mark.vllm
def test_git_bisect_finds_the_wrong_line_past_a_commit_that_cannot_be_observed(tree):
    trees.git(tree, "init", "-q")
    good = trees.commit(tree, "good")
    trees.change(tree, LOOKALIKES["sync-load-overdraws-pool"].edit)
    bad = trees.commit(tree, "the wrong line")
    refactorings.rename_a_field(tree)
    trees.commit(tree, "cannot be observed")
    trees.git(tree, "checkout", bad, "--", ".")
    trees.commit(tree, "can again")
    trees.git(tree, "bisect", "start", "HEAD", good)
    words = ("replay", CASES / "hidden-full-pool.toml", "--vllm=.", "--backend=sim", "--git-bisect")
    assert f"{bad} is the first bad commit" in trees.git(tree, "bisect", "run", *COMMAND, *words)
    assert "git bisect skip" in trees.git(tree, "bisect", "log")


def refusal_of(tree):
    files, base = Sources(tree / "vllm"), Sources(trees.package_of(NEWEST))
    subject = Subject(files, base, lock_files.load(NEWEST), None, ())
    return refusal(subject, survey(subject).lost)


def flags_in(refused):
    return re.findall(r"^  (--rename) (\S+)$", refused or "", re.MULTILINE)


@pytest.mark.vllm
def test_six_refactorings_at_once_show_what_their_base_shows(tree, engine_for):
    refactorings.all_six(tree)
    given = tuple(renames.parse(flag) for _, flag in flags_in(refusal_of(tree)))
    assert [(each.old, each.new) for each in given] == [
        ("new_block_ids_to_zero", "blocks_to_clear")
    ]
    # One call is left as it was, which no alias may hide.
    left = Edit("v1.core.sched.scheduler:reset_prefix_cache", "_evict_running", "_preempt_request")
    trees.change(tree, left)
    before, base = files_in(tree), engine_for(NEWEST, "sim")
    with engine_on(NEWEST, "sim", tree=tree, renames=given) as engine:
        assert sum("followed the rename" in note for note in engine.notes) == 4
        reached = Counter()
        for trace in BUSY:
            here, there = (replay(each, trace).result for each in (engine, base))
            assert [f.signature for f in here.findings] == [f.signature for f in there.findings]
            assert here.reached == there.reached
            reached.update(here.reached)
        assert reached["preemption"]

        forced = Trace((Add("a", 3, 9), Step(), ResetPrefixCache(force=True)), {}, "nemotron-h")
        (found,) = replay(engine, forced).result.findings
        assert found.signature.cause == "reset_prefix_cache: AttributeError in reset_prefix_cache"
        assert f"{tree}/vllm/v1/core/sched/scheduler.py" in found.violation.detail
    assert files_in(tree) == before


@pytest.mark.nightly
@pytest.mark.vllm
@pytest.mark.parametrize(
    "refactor", (refactorings.all_six, *refactorings.REFACTORINGS), ids=lambda each: each.__name__
)
def test_a_refactoring_passes_against_its_base_with_at_most_one_rerun(tree, tmp_path, refactor):
    refactor(tree)
    words = ("fuzz", f"--vllm={tree}", f"--baseline={NEWEST}", "--transitions=2000", "--workers=1")
    done = command(*words, *SEARCH, "--json", cwd=tmp_path)
    needs_flag = refactor in (refactorings.rename_a_field, refactorings.all_six)
    assert (done.returncode == 3) == needs_flag, done.stderr
    if done.returncode == 3:
        done = command(*words, *SEARCH, "--json", *chain(*flags_in(done.stderr)), cwd=tmp_path)
    status, result = as_json(done)
    assert (status, result["verdict"], result["fixed"]) == (0, "passed", [])
