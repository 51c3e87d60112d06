"""Exported scripts fail where the bug is, pass where it is not, and say when they cannot tell."""

import ast
import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest
import uv

from conformance.bugs.records import fixes
from conformance.check.violations import Signature, Violation
from conformance.cli.export import finding_meant
from conformance.drive.recipe import Made, Recipe
from conformance.drive.setup import Build
from conformance.errors import BadInput
from conformance.export import bug_report, drafts, trial, unit_test
from conformance.export.assemble import PARTS
from conformance.export.case import Case
from conformance.export.checks import checks_for
from conformance.export.folding import folded
from conformance.export.header import read_header
from conformance.export.patch import Patch
from conformance.export.patch import patch_for as diff_for
from conformance.export.short_script import short_scripts
from conformance.export.unit_test import engine_tests, scheduler_tests
from conformance.export.whole_script import whole_script
from conformance.findings.results import Finding, Result
from conformance.observation.profile import Feature, Group, Profile
from conformance.process.supervisor.environment import for_vllm
from conformance.process.supervisor.script import run_script
from conformance.process.wire import TREE_VARIABLE
from conformance.releases.environments import CACHE_VARIABLE
from conformance.run.replay import replay
from conformance.trace import ops
from conformance.trace.fixtures import fixture_paths, shipped_fixtures
from conformance.trace.model import Expect, Trace
from conformance.trace.write import dumps
from tests import trees
from tests.harness import NEWEST, as_json, command, nightly, python_of

HOSTILE = 'a"\'\'\'"""\\\n````\r\nraise SystemExit(9) #{{7*7}}{x}<img src=x>\x1b[2J\u202e é'


def file_name(prefix, name):
    return f"{prefix}_{name.replace('-', '_')}.py"


def case_of(engine, name):
    done = replay(engine, shipped_fixtures()[name])
    return Case.of(finding_meant(done), engine, done)


def alone(version, *arguments, tree=""):
    """With vLLM's interpreter, and nothing of ours on its path."""
    environment = for_vllm(os.environ) | {TREE_VARIABLE: str(tree), "HF_HUB_OFFLINE": "1"}
    words = [python_of(version), "-I", *arguments]
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=900)


def under_pytest(version, folder):
    """What pytest says of each test in the folder, in its summary."""
    site = folder / "site"
    install = ["pip", "install", "-q", "--python", python_of(version), "pytest", "--target", site]
    subprocess.run([uv.find_uv_bin(), *install], check=True)
    start = "import sys; sys.path.append(sys.argv.pop()); import pytest; pytest.main()"
    flags = ["-rA", "--tb=no", "-vv", "-p", "no:cacheprovider", "--rootdir", folder]
    done = alone(version, "-c", start, *flags, *folder.glob("test_*.py"), site)
    lines = (line for line in done.stdout.split("\n") if line.startswith(("FAILED", "PASSED")))
    return {line.partition("::")[2].partition(" ")[0]: line for line in lines}


def rendered(engine, name, folder, prefix="repro"):
    """As `export` writes it, on an engine that is already loaded."""
    file = file_name(prefix, name)
    written = trial.first_to_fail(engine, case_of(engine, name), file, prefix == "test")
    (folder / file).write_text(written.source)
    return folder / file


@pytest.mark.parametrize("later", ["0.7.3", nightly("0.5.3")])
def test_pr_6425_fails_before_and_passes_after(command_here, tmp_path, later):
    """On the async front, with no [expect], a hostile ID, and a file named as a module."""
    steps = (ops.Add(HOSTILE, 5, 4), ops.Step(), ops.Abort(HOSTILE))
    (tmp_path / "vllm.toml").write_text(dumps(Trace(steps, {"max_num_seqs": 4}, front="async")))
    done = command_here("export", "vllm.toml", "--vllm=0.5.2", "--backend=cpu", "--out=out")
    assert done.returncode == 0, done.stderr
    (script,) = tmp_path.glob("out/*.py")

    def executed(version):
        return as_json(command_here("exec", script, f"--vllm={version}", "--backend=cpu", "--json"))

    status, result = executed("0.5.2")
    (finding,) = result["findings"]
    assert (status, finding["known_as"]) == (1, "abort-never-reported")
    assert repr(HOSTILE) in finding["message"]
    assert executed(later)[0] == 0
    assert "It has not been run on a GPU" in script.with_suffix(".md").read_text()

    # Without site-packages there is no vLLM to start.
    bare = subprocess.run([sys.executable, "-IS", script], capture_output=True, text=True)
    assert (bare.returncode, bare.stdout[:11]) == (3, "CANNOT TELL")


@pytest.mark.parametrize(
    "name", ["idle-step-drops-finished-id", "idle-step-drops-finished-id-async"]
)
def test_pr_15296_fails_and_passes_with_its_fix(engine_for, tmp_path, name):
    script = rendered(engine := engine_for("0.7.3", "cpu"), name, tmp_path)
    assert run_script(engine, script).status == 1
    assert (
        run_script(engine_for("0.7.3", "cpu", "fix idle-step-drops-finished-id"), script).status
        == 0
    )


def test_a_lost_id_shows_though_the_engine_then_crashes(engine_for, tmp_path):
    engine = engine_for("0.7.3", "cpu")
    script = rendered(engine, "priority-victim-finishes-unreported", tmp_path)
    assert run_script(engine, script).status == 1


def test_a_v1_script_shows_a_resume_from_unwritten_state(engine_for, tmp_path):
    engine = engine_for(NEWEST, "sim")
    script = rendered(engine, "resume-from-unwritten-state", tmp_path)
    done = run_script(engine, script)
    assert done.status == 1
    assert "first 160 tokens" in done.last_line
    script.write_text(script.read_text().replace('policy": "priority"', 'policy": "fcfs"'))
    assert run_script(engine, script).status == 0
    script.write_text(script.read_text().replace("batch.scheduled_new_reqs", "batch.moved"))
    assert run_script(engine, script).status == 3


@pytest.mark.parametrize(
    ("source", "status"),
    [("assert 0", 1), ("1 / 0", 3), ("import os; os.abort()", 3), ("raise SystemExit", 0)],
)
def test_a_script_s_own_mistake_is_no_violation(engine_for, tmp_path, source, status):
    (tmp_path / "mine.py").write_text(f"print('so far')\n{source}")
    done = run_script(engine_for("0.7.3", "cpu"), tmp_path / "mine.py")
    assert done.status == status
    assert done.output.startswith("so far")


def test_a_test_file_with_no_test_cannot_tell(engine_for, tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "class TestIt:\n    def test_it(self):\n        assert 0"
    )
    done = run_script(engine_for("0.7.3", "cpu"), tmp_path / "test_mine.py")
    assert done.status == 3
    assert "no top-level test function" in done.last_line


def test_another_model_takes_the_place_of_the_script_s(engine_for, tmp_path):
    (tmp_path / "mine.py").write_text("import vllm; print(vllm.EngineArgs(model='mine').model)")
    done = run_script(engine_for("0.7.3", "cpu"), tmp_path / "mine.py", "mamba")
    assert done.last_line.endswith("presets/mamba")


def test_no_script_is_made_for_a_bug_that_does_not_show(engine_for):
    done = replay(engine_for("0.7.3", "cpu"), shipped_fixtures()["abort-never-reported"])
    with pytest.raises(BadInput, match=r"does not show on vLLM 0\.7\.3"):
        finding_meant(done)


def case_with(signature, trace, is_v0=False):
    groups = (Group("moving state", 4),)
    features = frozenset(Feature) - {Feature.POOLING}
    profile = Profile(4, 64, 4, 64, 64, 32, 4, groups, features, "finished_req_ids")
    build = Build(NEWEST, "cpu", (), (), frozenset(trace.engine), frozenset(), False)
    build = build._replace(has_core_process=not is_v0)
    return Case(Finding(Violation(signature, HOSTILE), trace), build, profile, reaches_end=False)


def everything_for(case):
    recipe = Recipe((("", Made("vllm", "Scheduler", {"0": HOSTILE})),), 1, 4, False)
    tests = [*engine_tests(case, "test_it"), *scheduler_tests(case, "test_it", recipe)]
    return [*short_scripts(case), *tests]


EVERY_OPERATION = (
    ops.Add(HOSTILE, 0, 2, count=2, n=2, priority=1, stop_after=2, resumable=True),
    ops.Add("b", 5, 1, prefix=ops.Prefix(HOSTILE, 2)),
    ops.Append(HOSTILE, 2),
    ops.Pause(),
    ops.Resume(),
    ops.ResetPrefixCache(True),
    ops.Finish(HOSTILE),
    ops.Abort(HOSTILE),
)
SIGNATURES = {
    *(
        Signature(t.expect.invariant, t.expect.kind, t.expect.cause)
        for t in shipped_fixtures().values()
        if "speculation" not in t.expect.cause
        and t.expect.invariant != "connector-contract"
        and t.expect.kind not in ("impossible-batch", "merged-answers", "wrong-vectors")
    ),
    *(Signature("slot-count", "leaked", pool) for pool in ("worker rows", "cache blocks")),
    *(Signature("finished-id-delivery", kind, HOSTILE) for kind in ("late", "duplicate")),
    *(Signature("request-records", kind, "") for kind in ("stray-output", "never-ended")),
    Signature("single-free", "double-release", "worker rows"),
    Signature("request-records", "kept", f"in {HOSTILE}"),
    Signature("no-crash", "impossible-batch", HOSTILE),
    Signature("bounded-hold", "excess", HOSTILE),
}


def test_every_file_defines_what_it_uses_and_imports_nothing_of_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(unit_test, "MOST_LINES", 1000)
    by_check = {}
    for signature, is_v0 in product(sorted(SIGNATURES), (True, False)):
        case = case_with(signature, Trace((), model="jamba"), is_v0)
        parts = (check.part for check in checks_for(signature, case.profile, is_v0))
        by_check[signature.kind, is_v0, *parts] = signature, is_v0
    assert {path.stem for path in PARTS.glob("checks/[a-z]*.py")} <= set().union(*by_check)
    sources = [
        source
        for (signature, is_v0), steps in product(by_check.values(), ((), EVERY_OPERATION))
        for source in everything_for(case_with(signature, Trace(steps, model="jamba"), is_v0))
    ]
    assert len(sources) > 2 * len(by_check)
    for number, source in enumerate(sources):
        assert not re.search(r"(import|from) conformance|hooks\.|CHECK_USES", source)
        (tmp_path / f"s{number}.py").write_text(source)
    undefined = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821,F401"]
    done = subprocess.run([*undefined, "--no-cache", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("source", "left"),
    [
        ("if A:\n    # why\n    f()\nelse:\n    g()\n", "# why\nf()\n"),
        (
            "if B:\n    f()\nelif x:\n    g()\nelif A:\n    h()\n",
            "if x:\n    g()\nelse:\n    h()\n",
        ),
        ("if A and (y := x):\n    f()\nif B and x:\n    g()\n", "if y := x:\n    f()\n"),
        ("y = x if not A else (z)\n", "y = z\n"),
    ],
)
def test_conditions_on_what_is_given_are_decided(source, left):
    assert folded(source, {"A": True, "B": False}) == left


def test_hostile_text_stays_text(monkeypatch):
    monkeypatch.setattr(unit_test, "MOST_LINES", 1000)

    def with_text(text):
        steps = (ops.Add(text, 5, 1, count=2, prefix=ops.Prefix(text, 2)), ops.Abort(text))
        settings = {"hf_overrides": {text: [text, float("inf")]}}
        trace = Trace(steps, settings, text, title=text, source=text, expect=Expect(vllm=(text,)))
        case = case_with(Signature("request-records", "kept", f"in {text}"), trace)
        return case.finding, [whole_script(case), *everything_for(case)]

    def shape(source):
        return [type(node) for node in ast.walk(ast.parse(source))]

    finding, sources = with_text(HOSTILE + "\n#> ../out\n\\")
    assert list(map(shape, sources)) == list(map(shape, with_text("plain")[1]))
    assert len(sources) == 5 and "\n#> ../out" not in sources[0]
    header = read_header(ast.parse(with_text(HOSTILE)[1][1]))
    assert (header.title, header.model) == (HOSTILE, HOSTILE)

    report = bug_report.draft(
        finding, Result(NEWEST, "cpu", HOSTILE), HOSTILE, Patch((HOSTILE,), HOSTILE)
    )
    title, prose = re.sub(r"(?m)^    .*$", "", report).split("\n", 1)
    assert re.fullmatch(r"# \[Bug\]: ` .*<img src=x>.* `", title)
    assert "<img" not in prose
    assert "`" not in prose
    assert not {"\x1b", "\u202e", "\r"} & set(report)


def test_a_draft_is_short_and_has_the_preemption_the_function_and_the_fix(engine_for):
    name, engine = "resume-from-unwritten-state", engine_for(NEWEST, "sim")
    done = replay(engine, shipped_fixtures()[name])
    patch = diff_for(fixes()[name].edits, engine.build.root)
    report = bug_report.draft(done.result.findings[0], done.result, "repro.py", patch)
    assert "is preempted" in report and "scheduling_policy=priority" in report
    assert re.search(r"In Scheduler.schedule \(vllm/v1/core/sched/scheduler.py, line \d+\)", report)
    assert re.search(r"(?m)^    \+.*evict_blocks", report)
    assert report.count("\n") <= 50


def test_a_test_of_the_scheduler_fails_under_pytest_with_nothing_of_ours(command_here, tmp_path):
    flags = "--vllm", NEWEST, "--backend", "sim", "--out", tmp_path
    done = command_here("export", "--pytest", "resume-from-unwritten-state", *flags)
    assert done.returncode == 0, done.stderr
    (test,) = tmp_path.glob("test_*.py")
    assert len(test.read_text().splitlines()) <= 100
    assert "skips its first 160 tokens" in under_pytest(NEWEST, tmp_path)[test.stem]


@pytest.mark.parametrize(
    ("name", "version", "driver"),
    [
        ("forced-reset-fails-on-session", NEWEST, "Core"),
        ("pipeline-runs-drafts-alone", NEWEST, "Core"),
        ("priority-tie-preempts-the-oldest", NEWEST, "Core"),
        ("partial-hit-never-fits", NEWEST, "Core"),
        ("sessions-deadlock-on-held-blocks", NEWEST, "Core"),
        ("parallel-sampling-abort-keeps-parent", NEWEST, "Client"),
        nightly("chained-block-copy-reads-zeros", "0.35.0", "Core"),
        nightly("partial-hit-never-fits", "0.34.0", "Core"),
    ],
)
def test_a_test_fails_and_passes_with_the_fix(engine_for, tmp_path, name, version, driver):
    test = rendered(engine := engine_for(version, "sim"), name, tmp_path, "test")
    assert f"run = {driver}(" in test.read_text()
    with engine.throwaway():
        assert not engine.fix(fixes()[name].edits)
        assert run_script(engine, test).status == 0


def test_a_finding_that_no_short_test_shows_is_refused(engine_for, tmp_path):
    with pytest.raises(BadInput, match="Leave out --pytest"):
        rendered(engine_for(NEWEST, "sim"), "push-keeps-record-of-abort", tmp_path, "test")


def test_a_whole_script_shows_a_bug_of_the_async_front(engine_for, tmp_path):
    script = rendered(engine_for(NEWEST, "sim"), "aborting-pause-kills-pooling", tmp_path)
    assert read_header(ast.parse(script.read_text())).backend == "sim"


@pytest.mark.nightly
def test_a_whole_script_passes_by_itself_on_a_tree_with_the_fix(engine_for, tmp_path):
    name = "aborting-pause-kills-pooling"
    script = rendered(engine_for(NEWEST, "sim"), name, tmp_path)
    with trees.changed(tree := trees.copy_of(NEWEST, tmp_path / "tree"), *fixes()[name].edits):
        done = alone(NEWEST, script, tree=tree)
    assert (done.returncode, done.stdout) == (0, "PASS: the bug did not show\n")


def test_a_whole_script_carries_every_module_of_ours_that_it_imports():
    script = whole_script(case_with(Signature("progress", "stuck", ""), Trace((), model="jamba")))
    files = re.findall(r"(?m)^#> (\S+?)(?:/__init__)?\.py$", script)
    carried = {each.replace("/", ".") for each in files}
    imported = set(re.findall(r"(?m)^#\|(?:from|import) (harness[\w.]*)", script))
    assert len(imported) > 50
    assert imported <= carried


def test_only_an_edited_file_is_protected(tmp_path):
    report = tmp_path / "repro_abort_never_reported.md"
    drafts.write(report, "a draft\n")
    drafts.refuse_if_edited(report)
    report.write_text(edited := report.read_text().replace("a draft", "my words"))
    done = command("export", fixture_paths()["abort-never-reported"], "--out", tmp_path)
    assert done.returncode == 2
    assert "--force" in done.stderr
    assert report.read_text() == edited


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export .", "holds 2 traces"),
        ("exec missing.py", "cannot be read"),
        ("exec async.toml", "is a trace"),
        ("exec broken.py", "not a Python script"),
    ],
)
def test_bad_input_is_refused_before_anything_is_installed(tmp_path, arguments, message):
    trace = Trace((ops.Step(),))
    (tmp_path / "async.toml").write_text(dumps(replace(trace, front="async")))
    (tmp_path / "parallel.toml").write_text(
        dumps(replace(trace, engine={"tensor_parallel_size": 2}))
    )
    (tmp_path / "broken.py").write_text("def")
    done = command(*arguments.split(), cwd=tmp_path, env={CACHE_VARIABLE: str(tmp_path / "cache")})
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert not (tmp_path / "cache").exists()
