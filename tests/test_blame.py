"""Whose fault it is: a refusal, a crash of vLLM's as it starts, or a gap of our own."""

import subprocess
from math import inf
from pathlib import Path

import pytest

from conformance.errors import EngineError, SettingsRefused, StandInFault, Unsupported
from conformance.probes import failures
from conformance.run.replay import replay
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Finish, Step
from conformance.triage.known import Known
from conformance.triage.replays import judge
from tests.faults.catalog import patch_for
from tests.harness import IN_PROCESS, NEWEST, command_json, engine_on, known_on, nightly, python_of

VERSION, MODEL = NEWEST, "nemotron-h"
PLAIN = (Add("a", 3, 2), Finish("a"))
DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}


def raised_by(*frames):
    """Each frame is a module's name and a statement, which may call the `next` one."""
    call = None
    for module, statement in reversed(frames):
        exec(f"def f():\n    {statement}", names := {"__name__": module, "next": call})
        call = names["f"]
    with pytest.raises(Exception) as raised:
        call()
    return raised.value


@pytest.mark.parametrize(
    ("frames", "kind"),
    [
        ([("vllm.config", "raise ValueError('too small')")], "SettingsRefused"),
        ([("vllm.config", "assert 0, 'needs chunking'")], "SettingsRefused"),
        ([("vllm.config", "assert 0")], "StartCrashed"),
        ([("vllm.config", "int('x')")], "StartCrashed"),
        ([("vllm.config", "None.typo")], "StartCrashed"),
        ([("vllm.config", "next()"), ("torch.nn", "raise ValueError('shape')")], "StartCrashed"),
        ([("vllm.config", "open('/no/such/file')")], "EngineError"),
        ([("vllm.config", "next()"), ("conformance.backends.x", "1 / 0")], "StandInFault"),
        ([("vllm.config", "raise RuntimeError('Found no NVIDIA driver')")], "Unsupported"),
    ],
)
def test_only_a_deliberate_exception_is_a_refusal(frames, kind):
    assert type(failures.at_start(raised_by(*frames))).__name__ == kind


def test_a_typo_at_start_up_is_a_finding_and_its_feature_reads_never(engine_for):
    engine = engine_for(VERSION, "sim", "typo-with-speculation")
    plan = Plan(
        MODEL, inf, 1, known=known_on(VERSION), transitions=1500, shrink_seconds=20, **IN_PROCESS
    )
    result = Search(engine, plan).run()
    (found,) = (finding for finding in result.findings if finding.is_new)
    assert found.signature == ("no-crash", "exception", "start-up: AttributeError in __init__")
    assert "speculative_config" in found.needs
    assert result.reached["engines with speculative_config"] == 0
    assert result.reached["engines with enable_prefix_caching=true"] > 0
    assert not [reason for reason in result.refused if "methd" in reason]


@pytest.mark.parametrize(
    ("fault", "front", "settings"),
    [
        ("typo-with-speculation", "async", DRAFTS),
        ("typo-in-a-worker", "sync", {"tensor_parallel_size": 2}),
        nightly("typo-in-a-worker", "async", {"tensor_parallel_size": 2}),
    ],
)
def test_a_crash_at_start_up_is_a_finding_in_any_process(engine_for, fault, front, settings):
    done = replay(engine_for(VERSION, "sim", fault), Trace(PLAIN, settings, MODEL, front))
    (found,) = done.result.findings
    assert found.signature.cause.startswith("start-up: AttributeError in ")


@pytest.mark.parametrize("front", ["sync", "async"])
def test_a_refusals_reason_has_no_numbers(engine_for, front):
    settings = {"block_size": 4, "max_model_len": 16, "num_gpu_blocks_override": 4}
    with pytest.raises(SettingsRefused) as refusal:
        replay(engine_for(VERSION, "sim"), Trace((), settings, MODEL, front))
    assert "KV cache" in refusal.value.reason
    assert not any(map(str.isdigit, refusal.value.reason))


def test_a_model_that_the_backend_cannot_compute_is_refused_by_its_layer(engine_for):
    model = str(Path(__file__).with_name("cases") / "olmo-hybrid")
    with pytest.raises(Unsupported, match=r"no kernels for this model's \w*GatedDeltaNet"):
        replay(engine_for(VERSION, "cpu"), Trace(PLAIN, {"load_format": "dummy"}, model))


@pytest.mark.parametrize("model", ["deepseek-v3", "deepseek-v3.2"])
def test_a_quantized_latent_cache_runs_on_sim_and_is_refused_on_cpu(engine_for, model):
    trace = Trace(PLAIN, {"kv_cache_dtype": "fp8"}, model)
    assert replay(engine_for(VERSION, "sim"), trace).result.findings == []
    with pytest.raises(Unsupported, match="no quantized cache"):
        replay(engine_for(VERSION, "cpu"), trace)


@pytest.mark.nightly
@pytest.mark.vllm
def test_a_release_that_the_backend_cannot_run_is_no_finding():
    with engine_on("0.28.0", "cpu") as engine, pytest.raises(EngineError, match="backend"):
        replay(engine, Trace(PLAIN, {}, MODEL))


@pytest.mark.parametrize(
    ("change", "front"),
    [
        ("runner.SimRunner._sample = lambda *_: 1 / 0", "sync"),
        ("runner.SimRunner._sample = lambda *_: 1 / 0", "async"),
        ("del runner.SimRunner.get_supported_tasks", "sync"),
    ],
)
def test_a_fault_in_a_stand_in_is_ours(engine_for, tmp_path, change, front):
    (patch := tmp_path / "ours.py").write_text(
        f"from conformance.backends.sim import runner\n{change}"
    )
    engine = engine_for(VERSION, "sim")
    engine.patch(str(patch))
    try:
        with pytest.raises(StandInFault, match="not in vLLM"):
            replay(engine, Trace(PLAIN, {}, MODEL, front))
    finally:
        engine.discard()


def test_an_error_in_our_reset_is_shown_and_not_hidden_by_a_restart(engine_for, tmp_path):
    (patch := tmp_path / "ours.py").write_text(
        "from conformance.drive.v1 import emptying\n"
        "emptying.getattr = None  # which only the second reset calls\n"
    )
    engine = engine_for(VERSION, "sim")
    engine.patch(str(patch))
    try:
        with pytest.raises(EngineError, match=r"not callable \(in conformance\..*emptying"):
            for _ in range(2):
                replay(engine, Trace(PLAIN, {}, MODEL))
    finally:
        engine.discard()


@pytest.mark.nightly
@pytest.mark.vllm
def test_a_crash_that_does_not_replay_is_ours_in_a_search(tmp_path):
    flags = (f"--vllm={VERSION}", "--backend=sim", "--transitions=500", "--workers=1", "--seed=1")
    status, result = command_json("fuzz", *flags, cwd=tmp_path, patch=patch_for("crash-once"))
    assert (status, result["verdict"]) == (3, "incomplete")
    assert [fault["kind"] for fault in result["harness_faults"]] == ["exit"]
    assert all(finding["known"] for finding in result["findings"])


@pytest.mark.vllm
def test_a_crash_that_does_not_replay_is_ours_in_a_replay():
    with engine_on(VERSION, "sim", patch=patch_for("crash-once")) as engine:
        done = replay(engine, Trace((Add("a", 3, 4), Step(), Abort("a")), {}, MODEL))
        with pytest.raises(StandInFault, match="not when it was tried again"):
            judge(engine, done, Known(), done.result.findings)


_COPIES = """
import torch
from conformance.backends.cpu_v1 import transfers

def copy(source, target, size):
    with transfers.on_stream(stream := transfers.Stream()):
        transfers.start_copy(*(torch.tensor([each]) for each in (source, target, size)))
    (event := transfers.Event()).record(stream)
    return event

one, two = torch.ones(64, dtype=torch.int8), torch.zeros(64, dtype=torch.int8)
for tensor in (one, two):
    transfers.allow_copies(tensor)
source, target = one.data_ptr(), two.data_ptr()
under_way = copy(source, target, 64)
del one
under_way.synchronize()
print(int(two.sum()))
del under_way
for span in ((target, target + 1, 64), (source, target, 1)):
    try:
        copy(*span)
    except IndexError as error:
        print(error)
"""


@pytest.mark.vllm
def test_a_copy_keeps_its_tensors_alive_and_raises_outside_them():
    root = Path(__file__).parents[1]
    done = subprocess.run(
        [python_of(VERSION), "-c", _COPIES], cwd=root, capture_output=True, text=True
    )
    copied, past_the_end, freed = done.stdout.splitlines()
    assert copied == "64"
    assert "outside every live tensor" in past_the_end and past_the_end == freed
