"""For each bug that is open in the newest vLLM, what `export --pytest` and `export` write. A file
must fail on that release, and is then run with the bug's fix. A test or a short script is run as
`exec` runs it, with the fix in memory. A whole script runs by itself, on a copy of vLLM's source
that has the fix. A test is "no GPU" only if it also fails under pytest, with nothing of ours.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import uv

from conformance.bugs.records import fixes
from conformance.cli.export import finding_meant
from conformance.errors import BadInput
from conformance.export import trial
from conformance.export.case import Case
from conformance.process.supervisor.environment import for_vllm
from conformance.process.wire import TREE_VARIABLE
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.versions import in_range
from tests import trees
from tests.harness import NEWEST, engine_on, python_of
from tests.measure import tables

_FORMS = {trial.OF_A_SCHEDULER: "no GPU", trial.OF_AN_ENGINE: "an engine", trial.WHOLE: "whole"}
_ENDINGS = {0: "passes", 1: "**fails**"}


def open_bugs():
    fixtures = shipped_fixtures().items()
    return [n for n, t in fixtures if in_range(NEWEST, t.expect.vllm) and not t.expect.same_bug_as]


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


def with_fix(engine, name, file, written, tree):
    edits = fixes()[name].edits
    if written.form != trial.WHOLE:
        with engine.throwaway():
            assert not engine.fix(edits)
            return trial.run_source(engine, file, written.source).status
    (script := tree / file).write_text(written.source, "utf-8")
    with trees.changed(tree, *edits):
        return alone(NEWEST, script, tree=tree).returncode


def _both(engine, name, tree):
    case, cells = case_of(engine, name), []
    for file, is_test in ((file_name("test", name), True), (file_name("repro", name), False)):
        try:
            written = trial.first_to_fail(engine, case, file, is_test, fixes()[name].edits)
        except BadInput:
            cells.append(None)
        else:
            cells.append([*written, with_fix(engine, name, file, written, tree)])
    return cells


def _cell(written):
    if not written:
        return ["none", ""]
    form, source, _, status = written
    lines = f", {source.count(chr(10)) + 2} lines" * (form != trial.WHOLE)
    return [_FORMS[form] + lines, _ENDINGS.get(status, "**cannot tell**")]


def main():
    with (
        engine_on(NEWEST, "sim") as sim,
        engine_on(NEWEST, "cpu") as cpu,
        tempfile.TemporaryDirectory() as scratch,
    ):
        folder, results = Path(scratch), {}
        tree = trees.copy_of(NEWEST, folder / "tree")
        for name in open_bugs():
            engine = cpu if shipped_fixtures()[name].expect.lack_on("sim") else sim
            test, _ = results[name] = tables.part(f"export {name}", _both, engine, name, tree)
            if test and test[0] == trial.OF_A_SCHEDULER:
                (folder / file_name("test", name)).write_text(test[1], "utf-8")
        said = under_pytest(NEWEST, folder)
        for file in folder.glob("test_*.py"):
            name = file.stem.removeprefix("test_").replace("_", "-")
            error = results[name][0][2].removeprefix("FAIL: ").partition(": ")
            assert said[file.stem].startswith("FAILED"), said[file.stem]
            assert (error[2] or error[0])[:30] in said[file.stem], said[file.stem]
    rows = [[name, *_cell(test), *_cell(script)] for name, (test, script) in results.items()]
    cured = sum(any(each and each[3] == 0 for each in both) for both in results.values())
    tables.write(
        "exports",
        "Exported tests and scripts",
        __doc__,
        f"On vLLM {NEWEST}, {cured} of {len(results)} have a file that fails without the fix and "
        "passes with it.",
        tables.table(["fixture", "test", "with the fix", "script", "with the fix"], rows),
    )


if __name__ == "__main__":
    main()
