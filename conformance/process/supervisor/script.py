"""Run a script in the supervised child, in place of an engine of our own."""

from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from conformance.errors import EngineLost
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.process.wire import CANNOT_TELL


class ScriptRun(NamedTuple):
    status: int
    output: str

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2]


def run_script(engine: SupervisedEngine, script: Path, model: str | None = None) -> ScriptRun:
    with NamedTemporaryFile(prefix="vllm-conformance-") as output:
        try:
            status, ending = engine.run_script(str(script.absolute()), output.name, model), ""
        except EngineLost as lost:
            failure = lost.failure
            status, ending = CANNOT_TELL, f"{failure.stack}\n{failure.message} ({failure.error})"
        return ScriptRun(status, output.read().decode(errors="replace") + ending)
