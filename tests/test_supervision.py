"""A hang or a hard crash is a finding with a trace. An engine that we cannot read is an error."""

from contextlib import nullcontext
from unittest.mock import Mock

import psutil
import pytest

from conformance.drive.setup import Setup
from conformance.errors import EngineError, SettingsRefused, Unsupported
from conformance.probes import failures
from conformance.process.supervisor import watchdog
from conformance.run import in_engine_server
from conformance.run.remote import RemoteRun
from conformance.run.replay import replay
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Finish, Step
from tests.beside import apply_directly, die_in_the_next_transition
from tests.harness import NEWEST, command, let_import_tests, visit

ABORT = Trace((Add("a", 3, 4), Step(), Abort("a")), {"max_model_len": 32, "max_num_seqs": 2})


def test_moved_internals_are_named_and_never_pass(engine_for):
    with pytest.raises(EngineError, match=r"--rename \S+Scheduler.deferred_frees=.*renamed_frees"):
        replay(engine_for(NEWEST, "sim", "moved-internals"), ABORT)


@pytest.mark.vllm
def test_the_gpu_backend_does_not_fall_back():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    done = command("replay", "free-called-twice", "--vllm=0.5.2", "--backend=gpu", env=hidden)
    assert done.returncode == 3
    assert "the gpu backend needs an accelerator" in done.stderr


def test_an_engine_that_takes_the_machines_memory_is_ended_with_its_stack(engine_for, monkeypatch):
    engine = engine_for(NEWEST, "sim", "memory-hog")
    monkeypatch.setattr(engine, "hang_seconds", 60)
    replay(engine, Trace((), ABORT.engine))
    monkeypatch.setattr(watchdog, "_LEAST_FREE_SHARE", 1.0)
    (finding,) = replay(engine, ABORT).result.findings
    assert finding.signature[:2] == ("no-crash", "memory")
    assert "finish_requests" in finding.violation.detail


def test_waiting_for_a_core_is_no_hang(monkeypatch):
    starved = Mock(pid=1, status=lambda: psutil.STATUS_RUNNING, cpu_times=lambda: (5.0, 1.0))
    starved.oneshot, starved.memory_info = nullcontext, lambda: Mock(rss=1)
    monkeypatch.setattr(watchdog, "family", lambda _: [starved])
    watch = watchdog.Watchdog(1, patience=1)
    assert {watch.verdict() for _ in range(100)} == {None}
    starved.status = lambda: psutil.STATUS_SLEEPING
    assert [watch.verdict() for _ in range(4)] == [None, None, None, "hang"]


@pytest.mark.parametrize("front", ["sync", "async"])
def test_a_failed_step_left_in_flight_does_not_fail_the_next_example(engine_for, front):
    engine = engine_for(NEWEST, "sim", "sampling-raises")
    engine.start(Setup("nemotron-h", front, {"max_model_len": 32, "async_scheduling": True}))
    run = RemoteRun(engine)
    run.apply(Add("a", 3, 4))
    run.apply(Step())
    assert not run.stopped
    assert {held for _, held, _ in RemoteRun(engine).call(in_engine_server.held)} == {0}


def test_what_a_stand_in_lacks_is_no_crash_of_vllm():
    with pytest.raises(NotImplementedError) as raised:
        exec("raise NotImplementedError('no such kernel')", {"__name__": "conformance.backends.x"})
    with pytest.raises(Unsupported, match="no such kernel"):
        failures.failed(raised.value)


def test_an_id_that_equals_one_of_vllms_constants_is_no_leak(engine_for):
    trace = Trace((Add("generate", 3, 1), Step(2)), ABORT.engine)
    assert replay(engine_for(NEWEST, "sim"), trace).result.findings == []


@pytest.mark.parametrize(
    ("version", "backend", "front"),
    [("0.5.2", "cpu", "sync"), (NEWEST, "sim", "sync"), (NEWEST, "sim", "async")],
)
def test_an_operation_that_an_adapter_does_not_handle_is_an_error(
    engine_for, version, backend, front
):
    model = "nemotron-h" if version == NEWEST else "jamba"
    (engine := engine_for(version, backend)).start(Setup(model, front, {}))
    with pytest.raises(Unsupported, match="no finish operation"):
        visit(engine, apply_directly, Finish("a"))


def test_prefix_caching_on_v0_is_refused_by_name(engine_for):
    with pytest.raises(Unsupported, match="prefix caching"):
        replay(engine_for("0.5.2", "cpu"), Trace(ABORT.ops, {"enable_prefix_caching": True}))


def kill_before_an_operation(engine, monkeypatch, when):
    visit = engine.visit

    def killing(take, answer, function, opening, actions):
        if when():
            monkeypatch.setattr(engine, "visit", visit)
            let_import_tests(engine)
            actions = [die_in_the_next_transition, *actions]
        return visit(take, answer, function, opening, actions)

    monkeypatch.setattr(engine, "visit", killing)


def test_an_engine_lost_while_a_request_runs_again_alone_is_a_finding(engine_for, monkeypatch):
    engine = engine_for("0.5.2", "cpu")
    monkeypatch.setattr(engine, "reset", resets := Mock(wraps=engine.reset))
    kill_before_an_operation(engine, monkeypatch, lambda: resets.call_count == 2)
    done = replay(engine, Trace((Add("a", 3, 2), Step(2)), ABORT.engine))
    assert [finding.signature[:2] for finding in done.result.findings] == [("no-crash", "exit")]


def test_an_engine_lost_while_a_finding_is_shrunk_is_reported(engine_for, monkeypatch):
    engine = engine_for("0.5.2", "cpu")

    def stop_at_a_finding(search):
        search.is_over = bool(search.result.findings)

    search = Search(engine, Plan("jamba", 300, 1, shrink_seconds=1), stop_at_a_finding)
    kill_before_an_operation(engine, monkeypatch, lambda: "shrinking" in search.activity)
    assert [finding.signature[:2] for finding in search.run().ours] == [("no-crash", "exit")]


def test_a_pool_that_is_too_small_is_named_with_its_model(engine_for):
    settings = {"block_size": 4, "max_model_len": 16, "num_gpu_blocks_override": 2}
    with pytest.raises(SettingsRefused, match="with llama, num_gpu_blocks_override = 2 is too few"):
        replay(engine_for(NEWEST, "sim"), Trace((), settings, "llama"))
