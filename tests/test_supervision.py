"""A hang or a hard crash is a finding with a trace. An engine that we cannot read is an error."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from conformance.engines import EngineError
from conformance.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Step
from tests.faults.catalog import patch_for
from tests.harness import COMMAND, command, engine_on, hunt

ABORT = Trace((Add("a", 3, 4), Step(), Abort("a")), {"max_model_len": 32, "max_num_seqs": 2})


def test_an_endless_loop_is_a_finding_with_its_stack():
    with engine_on("0.34.0", "sim", hang_seconds=3, patch=patch_for("endless-loop")) as engine:
        (finding,) = replay(engine, ABORT).result.findings
    assert finding.signature == ("no-crash", "hang", "abort: hang in abort_request")
    assert "finish_requests" in finding.violation.detail


def test_a_hard_exit_is_found_with_a_trace_that_replays():
    with engine_on("0.34.0", "sim", patch=patch_for("hard-exit")) as engine:
        quarry = {"exit": lambda finding: finding.signature.kind == "exit"}
        finding = hunt(engine, "jamba", 1, 300, quarry, shrinks=False)["exit"]
        (again,) = (f for f in replay(engine, finding.trace).result.findings if not f.follows)
    assert finding.signature == ("no-crash", "exit", "abort: exit status 7 in unknown")
    assert isinstance(finding.trace.ops[-1], Abort)
    assert again.signature == finding.signature


def test_moved_internals_are_named_and_never_pass(engine_for):
    with pytest.raises(EngineError, match=r"cannot observe this vLLM.*deferred_frees"):
        replay(engine_for("0.34.0", "sim", "moved-internals"), ABORT)


def test_the_gpu_backend_does_not_fall_back():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    done = command("replay", "free-called-twice", "--vllm=0.7.3", "--backend=gpu", env=hidden)
    assert done.returncode == 3
    assert "the gpu backend needs an accelerator" in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_search_keeps_its_traces_and_leaves_no_process(tmp_path, stop):
    words = [
        "fuzz",
        "--vllm=0.5.2",
        "--backend=cpu",
        "--no-known",
        "--time=1h",
        f"--out={tmp_path}",
    ]
    scratch = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, *words], env=scratch, stdout=subprocess.PIPE) as fuzz:
        try:
            while not list(tmp_path.glob("*.toml")):
                assert fuzz.poll() is None
                time.sleep(0.2)
            children = psutil.Process(fuzz.pid).children(recursive=True)
            fuzz.send_signal(stop)
            output, _ = fuzz.communicate(timeout=120)
        finally:
            fuzz.kill()
    _, alive = psutil.wait_procs(children, timeout=10)
    assert children
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert list(tmp_path.glob("*.toml"))
    if stop == signal.SIGINT:
        assert fuzz.returncode == 130
        assert b"Replay: vllm-conformance replay" in output
