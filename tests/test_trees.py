"""A source tree, and its base."""

from pathlib import Path

import pytest

from conformance.engines import renames
from conformance.releases import choice
from conformance.run.replay import replay
from conformance.trace.errors import BadInput
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Add, ResetPrefixCache, Step
from conformance.triage.evidence import FIXES
from tests import trees
from tests.faults.lookalikes import LOOKALIKES
from tests.harness import COMMAND, command_json, engine_on

VERSION, CASES = "0.35.0", Path(__file__).with_name("cases")
PARENT, RESET = "parallel-sampling-abort-keeps-parent", "forced-reset-fails-on-session"
SEARCH = ("--backend=sim", "--front=sync", "--engine=tensor_parallel_size=1", "--seed=1")


@pytest.fixture
def tree(tmp_path):
    return trees.copy_of(VERSION, tmp_path / "tree")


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
        ("0.35.0", "0.35.0"),
        ("0.35.0+precompiled", "0.35.0"),
        ("0.35.0rc2.dev7+g1a2b3c", "0.35.0"),
        ("0.34.1.dev212+g1a2b3c.d20261201.cu129", "0.34.0"),
        ("0.36.1rc1.dev3+g1a2b3c", "0.35.0"),
        ("0.7.4.dev1+g1a2b3c", "0.7.3"),
    ],
)
@pytest.mark.vllm
def test_a_tree_runs_over_the_nearest_release(tmp_path, version, release):
    chosen = choice.named(empty_tree(tmp_path, version))
    assert (chosen.version, chosen.tree, chosen.tree_version) == (release, tmp_path, version)


@pytest.mark.vllm
def test_a_checkout_goes_by_its_tags(tmp_path):
    empty_tree(tmp_path, "0.7.3")
    trees.git(tmp_path, "init", "-q")
    trees.commit(tmp_path, "release")
    trees.git(tmp_path, "tag", "v0.34.0")
    trees.commit(tmp_path, "change")
    chosen = choice.named(str(tmp_path))
    assert (chosen.version, chosen.tree_version) == ("0.34.0", "0.34.1.dev1")


@pytest.mark.parametrize("version", ["dev", "0.1.dev1+g1a2b3c"])
@pytest.mark.vllm
def test_a_tree_with_no_version_needs_to_be_told(tmp_path, version):
    path = empty_tree(tmp_path, version)
    with pytest.raises(BadInput, match="--assume-version"):
        choice.named(path)
    assert choice.named(path, "0.34.0").version == "0.34.0"
    assert choice.named_pair(path, "0.33.0", None, ("", ""))[0].version == "0.33.0"


@pytest.mark.vllm
def test_a_change_is_judged_against_its_base_and_the_tree_is_left_as_it_was(tree, tmp_path):
    trees.change(tree, *FIXES[RESET].edits, LOOKALIKES[PARENT].edit)
    before = files_in(tree)
    flags = (f"--vllm={tree}", f"--baseline={VERSION}", "--transitions=10000", "--workers=1")
    status, result = command_json("fuzz", *flags, *SEARCH, cwd=tmp_path)
    (introduced,) = (f for f in result["findings"] if f["status"] != "pre-existing")
    assert (status, result["verdict"], result["fixed"]) == (1, "failed", [RESET])
    assert (introduced["status"], introduced["needs"]) == ("introduced", ["add.n"])
    assert len(result["findings"]) > 1
    assert files_in(tree) == before


@pytest.mark.vllm
def test_a_wrong_line_that_cuts_fixtures_short_has_fixed_none_of_them(tree, tmp_path):
    trees.change(tree, LOOKALIKES["sync-load-overdraws-pool"].edit)
    flags = (f"--vllm={tree}", f"--baseline={VERSION}", "--workers=1")
    status, result = command_json("fuzz", *flags, *SEARCH, cwd=tmp_path)
    assert (status, result["fixed"]) == (1, [])


@pytest.mark.vllm
def test_what_the_base_has_too_fails_nothing_and_a_bug_that_comes_back_does(tree):
    trees.change(tree, *FIXES[RESET].edits)
    flags = (RESET, PARENT, "--backend=sim")
    status, result = command_json("replay", *flags, f"--vllm={tree}", f"--baseline={VERSION}")
    assert (status, result["verdict"], result["fixed"]) == (0, "passed", [RESET])
    assert [finding["status"] for finding in result["findings"]] == ["pre-existing"]

    status, result = command_json("replay", *flags, f"--vllm={VERSION}", f"--baseline={tree}")
    assert (status, [f["status"] for f in result["findings"]]) == (
        1,
        ["introduced", "pre-existing"],
    )


@pytest.mark.vllm
def test_git_bisect_finds_the_wrong_line_past_a_commit_that_cannot_be_observed(tree):
    trees.git(tree, "init", "-q")
    good = trees.commit(tree, "good")
    trees.change(tree, LOOKALIKES["sync-load-overdraws-pool"].edit)
    bad = trees.commit(tree, "the wrong line")
    trees.rename_everywhere(tree, "deferred_frees", "renamed_frees")
    trees.commit(tree, "cannot be observed")
    trees.rename_everywhere(tree, "renamed_frees", "deferred_frees")
    trees.commit(tree, "can again")
    trees.git(tree, "bisect", "start", "HEAD", good)
    words = ("replay", CASES / "hidden-full-pool.toml", "--vllm=.", "--backend=sim", "--git-bisect")
    assert f"{bad} is the first bad commit" in trees.git(tree, "bisect", "run", *COMMAND, *words)
    assert "git bisect skip" in trees.git(tree, "bisect", "log")


@pytest.mark.vllm
def test_a_renamed_name_is_followed_but_a_rename_left_half_done_still_fails(tree):
    scheduler = "vllm.v1.core.sched.scheduler.Scheduler"
    names = {"deferred_frees": "pending_frees", "_preempt_request": "_evict_request"}
    for old, new in names.items():
        trees.rename_everywhere(tree, f"self.{old}", f"self.{new}")
        trees.rename_everywhere(tree, f"def {old}", f"def {new}")
    trees.change(tree, ("v1.core.sched.scheduler:reset_prefix_cache", "_evict_req", "_preempt_req"))
    given = tuple(renames.parse(f"{scheduler}.{old}={new}") for old, new in names.items())
    with engine_on(VERSION, "sim", tree=tree, renames=given) as engine:
        done = replay(engine, shipped_fixtures()["resume-from-unwritten-state"])
        assert done.reproduces and done.result.reached["preemption"]

        forced = Trace((Add("a", 3, 9), Step(), ResetPrefixCache(force=True)), {}, "nemotron-h")
        (found,) = replay(engine, forced).result.findings
        assert found.signature.cause == "reset_prefix_cache: AttributeError in reset_prefix_cache"
        assert f"{tree}/vllm/v1/core/sched/scheduler.py" in found.violation.detail

    with engine_on(VERSION, "sim", renames=given) as engine:
        assert replay(engine, shipped_fixtures()["resume-from-unwritten-state"]).reproduces
