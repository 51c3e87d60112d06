"""V1 as `vllm serve` runs it: the async front, a core process, and several workers."""

import ipaddress
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from conformance.drive.setup import Setup
from conformance.errors import Unsupported
from conformance.run.fronts import fronts_differ
from conformance.run.remote import RemoteRun
from conformance.run.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Append, Finish, Read, Step
from conformance.trace.write import dumps
from tests import beside
from tests.faults.catalog import SERVER_FAULTS
from tests.harness import NEWEST, let_import_tests
from tests.processes import running, wait_for

MODEL = "nemotron-h"
SMALL = {"max_model_len": 32, "max_num_seqs": 2, "block_size": 4, "async_scheduling": False}
TWO = {**SMALL, "tensor_parallel_size": 2}
SERVED = (Add("a", 3, 4), Step(), Add("b", 5, 2), Abort("a"), Finish("b"))


def on_async(*ops):
    return Trace(ops, SMALL, MODEL, "async")


@pytest.mark.parametrize("name", SERVER_FAULTS)
def test_a_fault_of_the_server_does_not_show_in_one_process(engine_for, name):
    engine = engine_for(NEWEST, "sim", name)
    assert replay(engine, Trace(SERVED, SMALL, MODEL)).result.findings == []


def test_the_rank_that_was_not_told_is_named(engine_for):
    engine = engine_for(NEWEST, "sim", "finished-ids-miss-a-rank")
    found = replay(engine, Trace(SERVED, TWO, MODEL)).result.findings
    first, *_ = (each for each in found if each.signature.invariant == "finished-id-delivery")
    assert "of rank 1" in first.violation.message


def test_held_outputs_let_an_abort_come_between_the_core_and_the_front_end(engine_for):
    trace = on_async(Add("a", 3, 1), Step(hold=True), Abort("a"), Add("a", 2, 2), Finish("a"))
    result = replay(engine_for(NEWEST, "sim"), trace).result
    assert (result.findings, result.reached["abort: ended, its output on the way"]) == ([], 1)


def test_an_abort_in_a_step_takes_effect_before_the_steps_tokens_do(engine_for):
    # This step samples the last token, and would have ended the request by its length.
    done = replay(engine_for(NEWEST, "sim"), on_async(Add("a", 3, 1), Abort("a", mid_step=True)))
    (lane,) = done.timeline[1].lanes
    assert (done.result.findings, lane.phase, lane.computed) == ([], "ended", 3)
    assert done.result.reached["ended: length"] == 1  # the drain's request


def test_a_client_that_reads_late_gets_all_of_its_output(engine_for):
    trace = on_async(Add("a", 3, 6, n=2, reads=False), Step(9), Read("a"))
    result = replay(engine_for(NEWEST, "sim"), trace).result
    assert (result.findings, result.reached["read"]) == ([], 1)


def test_the_fronts_agree(engine_for):
    engine = engine_for(NEWEST, "sim")
    sync, other = (
        replay(engine, Trace(SERVED, SMALL, MODEL, front)) for front in ("sync", "async")
    )
    assert any(row.delivered for row in sync.timeline)
    assert fronts_differ(sync, other) is None


def test_what_an_engine_lacks_is_named(engine_for):
    with pytest.raises(Unsupported, match="streams"):
        replay(engine_for(NEWEST, "sim"), replace(on_async(Step(hold=True)), front="sync"))
    with pytest.raises(Unsupported, match="need 2 workers"):
        replay(engine_for(NEWEST, "cpu"), Trace(SERVED, TWO, MODEL))


@pytest.mark.parametrize(
    ("fault", "front", "where"),
    [
        ("worker-killed-in-step", "sync", "a worker"),
        ("worker-killed-in-step", "async", "a worker"),
        ("core-killed-in-step", "async", "the core"),
    ],
)
def test_a_process_killed_in_a_step_is_a_finding(engine_for, fault, front, where):
    engine = engine_for(NEWEST, "sim", fault)
    (finding,) = replay(engine, Trace(SERVED, TWO, MODEL, front)).result.findings
    assert finding.signature == ("no-crash", "exit", f"step: Killed in {where}")
    assert ("rank 1" in finding.violation.message) == (where == "a worker")


@pytest.mark.vllm
def test_sockets_are_local_and_a_kill_leaves_nothing_behind(tmp_path):
    ops = (Add("a", 3, 4), Step(99_000))
    (trace := tmp_path / "long.toml").write_text(dumps(Trace(ops, TWO, MODEL, "async")))
    words = ("replay", trace, f"--vllm={NEWEST}", "--backend=sim")
    with running(*words, log=tmp_path / "log") as command:

        def files():
            mapped = (m.path for process in command.members() for m in process.memory_maps())
            return {Path(path) for path in mapped if path.startswith("/dev/shm/psm")}

        # One queue to the workers, one between them, and one back from each.
        shared = wait_for(lambda: command.said("Loading") and len(found := files()) >= 4 and found)
        connections = [c for process in command.members() for c in process.net_connections("all")]
        os.killpg(command.process.pid, signal.SIGKILL)
        wait_for(lambda: not command.members(), seconds=60)
    paths = {Path(c.laddr) for c in connections if isinstance(c.laddr, str) and c.laddr}
    addresses = {end.ip for c in connections for end in (c.laddr, c.raddr) if hasattr(end, "ip")}
    assert paths and addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert [path for path in (*paths, *shared) if path.exists()] == []


def test_a_stream_left_by_an_earlier_example_aborts_nothing_when_collected(engine_for, tmp_path):
    engine = engine_for(NEWEST, "sim")
    reuse = on_async(Add("a", 1, 1, reads=False), Step(), Add("a", 1, 1))
    assert replay(engine, reuse).result.findings == []

    run = RemoteRun(engine)
    run.apply(Add("a", 1, 2))
    (tmp_path / "collect.py").write_text("import gc; gc.collect()")
    engine._call("patch", str(tmp_path / "collect.py"))
    run.drain()
    assert run.sightings == {}


@pytest.mark.parametrize("front", ["sync", "async"])
def test_a_session_goes_on_after_an_input_that_does_not_fit(engine_for, front):
    opening = (Add("a", 4, 2, resumable=True), Finish("a"))
    ops = (*opening, Append("a", 31), Append("a", 1), Finish("a"), Append("a", 2, 3), Finish("a"))
    engine = engine_for(NEWEST, "sim")
    engine.start(Setup(MODEL, front, SMALL))
    run = RemoteRun(engine)
    for op in ops:
        run.apply(op)
    assert run.sightings == {}
    let_import_tests(engine)
    assert run.call(beside.answers_of_the_first_call) == (3, 2 + 0 + 3)
