"""The half of `confirm` that runs in vLLM's Python, where `tests` is vLLM's package."""

import gc
import json
import os
import runpy
import signal
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import pytest

from conformance.patching.edits import Changes, DoesNotApply, Edit

# An undoing that fails the test in one of these ways is itself broken.
SLIPS = ("NameError", "UnboundLocalError", "SyntaxError", "IndentationError")


def load_vllm():
    from vllm.config import ModelConfig
    from vllm.platforms import current_platform

    # The CPU platform would overrule what the tests ask for, such as async scheduling.
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    for module in ("tests.conftest", "tests.utils", "tests.v1.core.utils"):
        import_module(module)
    runpy.run_path(str(Path(__file__).with_name("stand_in_models.py")))
    ModelConfig(model="facebook/opt-125m", dtype="float16")
    gc.freeze()


class Outcomes:
    """A pytest plugin."""

    def __init__(self):
        self.passed, self.failed, self.broken = 0, [], []

    def pytest_itemcollected(self, item):
        item.add_marker("skip_global_cleanup")

    def pytest_runtest_logreport(self, report):
        self.passed += report.when == "call" and report.passed

    def pytest_exception_interact(self, call, report):
        reason = f"{call.excinfo.typename}: {call.excinfo.value}".splitlines()[0][:160]
        is_slip = any(f"{slip}: " in report.longreprtext for slip in SLIPS)
        (self.broken if is_slip or call.when == "collect" else self.failed).append(reason)


def outcome_of(test, undoing):
    try:
        Changes().apply(Edit(*edit) for edit in undoing)
    except (DoesNotApply, SyntaxError) as error:
        return "broke", repr(error)
    if test.startswith("tests/v1/engine/"):
        # Some files skip themselves without a GPU, although some of their tests use only mocks.
        with patch("pytest.skip"):
            import_module("tests.v1.engine.test_engine_core")
    seen = Outcomes()
    pytest.main([test, "-xq", "-rs", "--tb=short", "-p", "no:cacheprovider"], plugins=[seen])
    if seen.broken:
        return "broke", seen.broken[0]
    if seen.failed:
        return "failed", seen.failed[0]
    return ("passed", f"{seen.passed} cases") if seen.passed else ("broke", "skipped or not found")


def forked(test, undoing, log, seconds):
    context = get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        os.setpgid(0, 0)
        with log.open("w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        outcome = outcome_of(test, undoing)
        sys.stdout.flush()
        theirs.send(outcome)

    child = context.Process(target=run)
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(seconds) else ("broke", f"no end within {seconds} s")
    except EOFError:
        return "broke", "the process died"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()


def is_confirmed(fix, logs, seconds):
    for run, undoing, wanted in (("stock", (), "passed"), ("undone", fix["undoing"], "failed")):
        outcome, detail = forked(fix["test"], undoing, logs / f"{fix['name']}.{run}.log", seconds)
        if outcome != wanted:
            print(f"UNCONFIRMED {fix['name']}: the {run} run {outcome} ({detail})", flush=True)
            return False
    print(f"confirmed   {fix['name']}: {detail}", flush=True)
    return True


if __name__ == "__main__":
    plan = json.load(sys.stdin)
    load_vllm()
    results = [is_confirmed(fix, Path(plan["logs"]), plan["seconds"]) for fix in plan["fixes"]]
    sys.exit(not all(results))
