"""Run the candidate scripts or tests, the simplest first, and keep the first that shows the bug."""

import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from conformance.drive.setup import Setup
from conformance.errors import BadInput
from conformance.export.case import Case
from conformance.export.serve_script import serve_script
from conformance.export.short_script import short_scripts
from conformance.export.unit_test import MOST_LINES, engine_tests, scheduler_tests
from conformance.export.whole_script import whole_script
from conformance.patching.edits import Edit
from conformance.process.supervisor.script import ScriptRun, run_script
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.process.wire import FAILED
from conformance.triage.impact import as_served, requests_showing

OF_A_SCHEDULER = "drives a scheduler alone, and needs no GPU"
OF_AN_ENGINE = "starts an engine, and needs a GPU or `exec`"
OF_A_SERVER = "starts a stock `vllm serve`, and needs a GPU or `exec`"
WHOLE = "carries our harness, since no short script shows this finding"
_RAISED_BY_VLLM = r"FAIL: (\w+ in \w+):"


class Written(NamedTuple):
    form: str
    source: str
    says: str

    @property
    def has_failed(self) -> bool:
        return self.says.startswith("FAIL")


def _scripts(case: Case) -> Iterator[tuple[str, str]]:
    yield from ((OF_AN_ENGINE, source) for source in short_scripts(case))
    yield WHOLE, whole_script(case)


def _tests(engine: SupervisedEngine, case: Case, function: str) -> Iterator[tuple[str, str]]:
    trace = case.finding.trace
    assert trace.model
    if recipe := engine.recipe(Setup(trace.model, "sync", trace.engine)):
        yield from ((OF_A_SCHEDULER, each) for each in scheduler_tests(case, function, recipe))
    yield from ((OF_AN_ENGINE, source) for source in engine_tests(case, function))


def run_source(engine: SupervisedEngine, name: str, source: str) -> ScriptRun:
    with TemporaryDirectory(prefix="vllm-conformance-") as folder:
        Path(folder, name).write_text(source, encoding="utf-8")
        trial = run_script(engine, Path(folder, name))
    return trial._replace(output=trial.output.replace(f"{folder}/", ""))


def against_a_server(engine: SupervisedEngine, case: Case, name: str) -> Written | None:
    """None unless a client can cause it, and could see it. It is kept however seldom it shows."""
    served = as_served(case.finding.trace)
    sent = requests_showing(engine, served, case.finding.signature)
    if not (source := sent and serve_script(case, served, sent)):
        return None
    return Written(OF_A_SERVER, source, run_source(engine, name, source).last_line)


def _fails_fixed(engine: SupervisedEngine, fix: tuple[Edit, ...], name: str, source: str) -> bool:
    with engine.throwaway():
        return not engine.fix(fix) and run_source(engine, name, source).status != 0


def first_to_fail(
    engine: SupervisedEngine, case: Case, name: str, is_test: bool, fix: tuple[Edit, ...] = ()
) -> Written:
    """A file with a short check must also pass with the fix, or it shows some other bug."""
    signature, trial = case.finding.signature, None
    for form, source in _tests(engine, case, Path(name).stem) if is_test else _scripts(case):
        trial = run_source(engine, name, source)
        raised = re.match(_RAISED_BY_VLLM, trial.last_line)
        is_it = trial.status == FAILED and (not raised or signature.cause.endswith(raised[1]))
        if is_it and not (form != WHOLE and fix and _fails_fixed(engine, fix, name, source)):
            return Written(form, source, trial.last_line)
    what = f"this finding ({'; '.join(signature)})"
    if is_test:
        raise BadInput(
            f"no test of {MOST_LINES} lines shows {what}. Leave out --pytest to get a script"
        )
    assert trial
    raise BadInput(
        f"the replay shows {what}, but the script ended with {trial.last_line!r}. "
        "Report it with its trace, which `vllm-conformance replay` runs"
    )
