"""Data-parallel ranks go on, and their messages arrive, only as the trace says."""

from pathlib import Path

import psutil
import pytest

from conformance.drive.setup import Setup
from conformance.errors import Unsupported
from conformance.observation.calls import FROM_COORDINATOR, FROM_OPERATOR, TO_COORDINATOR
from conformance.patching.edits import Edit
from conformance.run.remote import RemoteRun
from conformance.run.replay import replay
from conformance.run.timeline import to_the_end
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Compile, DelayMessages, Deliver, Pause, Resume, Step
from conformance.trace.read import read_trace
from tests.harness import BEFORE_NEWEST, NEWEST, nightly
from tests.watched import servers

SETTINGS = {"block_size": 4, "max_model_len": 32, "data_parallel_size": 2}
WAVES = Setup("deepseek-v3", "async", SETTINGS)


def _played(engine, *ops):
    engine.start(WAVES)
    (run := RemoteRun(engine, rows=to_the_end)).play(ops)
    rows = list(run.rows)
    run.drain()
    assert list(run.sightings) == []
    return rows, run.reached


def test_a_step_ends_only_once_the_other_rank_has_heard_of_the_wave_and_joined_it(engine_for):
    rows, _ = _played(
        engine_for(NEWEST, "sim"),
        *(DelayMessages(), Add("a", 3, 4, rank=1), Step(2), Deliver(TO_COORDINATOR, 1), Step()),
        *(Deliver(FROM_COORDINATOR, 0), Step(rank=0)),
    )
    assert [row.slot_holders for row in rows] == [()] * 7 + [("a",)]
    assert [name for name, held, _ in rows[-1].pools if held] == [
        "rank 1 worker rows",
        "rank 1 cache blocks",
    ]


def test_a_pause_may_reach_the_ranks_steps_apart(engine_for):
    _, reached = _played(
        engine_for(NEWEST, "sim"),
        *(Add("a", 3, 9), DelayMessages(), Pause(), Deliver(FROM_OPERATOR, 1), Step(3)),
    )
    assert reached["ranks: a pause has reached only some"] == 4


@pytest.mark.parametrize("version", [nightly(each) for each in ("0.33.0", *BEFORE_NEWEST)])
def test_ranks_are_idle_again_for_a_second_example(engine_for, version):
    engine = engine_for(version, "sim")
    for _ in range(2):
        _played(engine, Add("a", 3, 9), Step())


def test_ranks_do_not_inherit_the_variables_of_an_earlier_server(engine_for):
    engine = engine_for(NEWEST, "sim")
    engine.start(Setup("llama", "http", {}))
    engine.start(with_adapters := WAVES._replace(settings=SETTINGS | {"enable_lora": True}))
    assert engine.setup == with_adapters


def test_what_a_core_runs_can_be_fixed_once_one_has_started(engine_for):
    engine = engine_for(NEWEST, "sim")
    engine.start(WAVES)
    harmless = Edit("v1.engine.core:EngineCoreProc.run_engine_core", "try:", "try:  # as it was")
    with engine.throwaway():
        assert not engine.fix((harmless,))


def test_ranks_listen_on_loopback_alone(engine_for):
    engine = engine_for(NEWEST, "sim")
    engine.start(WAVES)
    server = psutil.Process(engine._child.server_pid)
    sockets = [s for each in (server, *server.children(True)) for s in each.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "unfit",
    [WAVES._replace(front="sync"), WAVES._replace(settings=SETTINGS | {"tensor_parallel_size": 2})],
)
def test_ranks_take_the_async_front_and_one_worker(engine_for, unfit):
    with pytest.raises(Unsupported, match="async front, and one worker"):
        engine_for(NEWEST, "sim").start(unfit)


@pytest.mark.nightly
@pytest.mark.vllm
@pytest.mark.parametrize("model", ["llama", "deepseek-v3"])
def test_watch_sees_each_rank_of_a_server(tmp_path, model):
    with servers.serving(tmp_path / "out", model, f"{servers.SMALL} -dp=2") as server:
        server.send(60)
        status, result = server.stop()
    assert (status, result["engines"], result["findings"]) == (0, 2, [])


def test_a_load_that_one_rank_never_reports_is_a_finding(engine_for):
    engine = engine_for(NEWEST, "sim")
    trace = read_trace(Path(__file__).parent / "cases/lawful/load-ends-on-the-second-rank.toml")
    silent = "self._results.finished_recving.add(name)", "pass"
    connector = "conformance.backends.scripted_connector:ScriptedConnector._end_here"
    with engine.throwaway():
        assert not engine.fix((Edit(connector, *silent),))
        (finding,) = replay(engine, trace).result.findings
    assert finding.signature.cause == "a load is never reported"


def _finding_with(engine, fault, trace):
    assert replay(engine, trace).result.findings == []
    with engine.throwaway():
        assert not engine.fix((fault,))
        return replay(engine, trace).result.findings[0].signature


def test_a_dummy_pass_that_spoils_a_requests_state_is_a_finding(engine_for):
    ops = Add("a", 3, 6, rank=1), Step(3), Pause(), Step(3), Resume()
    stale = Edit(
        "v1.worker.gpu.block_table:BlockTables.get_dummy_block_tables",
        "block_table[:num_rows].zero_()",
        "pass",
    )
    trace = Trace(ops, SETTINGS | {"enable_prefix_caching": False}, "nemotron-h", "async")
    assert _finding_with(engine_for(NEWEST, "cpu"), stale, trace).invariant == "output-isolation"


@pytest.mark.nightly
def test_a_collective_that_a_dummy_pass_leaves_out_is_a_finding(engine_for):
    drafts = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    no_drafter = Edit(
        "v1.worker.gpu.model_runner:GPUModelRunner._dummy_run",
        " if self.speculator is not None",
        " if False",
    )
    trace = Trace((Add("a", 3, 6, rank=1),), SETTINGS | drafts, "deepseek-v3", "async")
    found = _finding_with(engine_for(NEWEST, "cpu"), no_drafter, trace)
    assert found[:2] == ("rank-agreement", "stalled")


def test_a_dummy_pass_before_a_batch_is_sampled_is_a_finding(engine_for):
    settings = {"async_scheduling": True, "async_scheduling_depth": 4, "skip_tokenizer_init": False}
    ops = Add("a", 3, 9, rank=0), Step(3), Add("b", 3, 9, grammar=True, rank=0), Compile("b")
    early = Edit(
        "v1.engine.core:DPEngineCoreProc.run_busy_loop",
        "while self.deferred_step is not None:",
        "while False:",
    )
    trace = Trace(ops, SETTINGS | settings, "deepseek-v3", "async")
    assert _finding_with(engine_for(NEWEST, "sim"), early, trace).invariant == "no-crash"


def test_a_pass_of_a_sleeping_rank_is_a_finding(engine_for):
    unguarded = Edit(
        "v1.engine.core:DPEngineCoreProc.run_busy_loop",
        "not self.model_executor.is_sleeping",
        "True",
    )
    trace = Trace((Pause(sleep=True), Pause(), Step(2)), SETTINGS, "deepseek-v3", "async")
    assert _finding_with(engine_for(NEWEST, "sim"), unguarded, trace).kind == "asleep"
