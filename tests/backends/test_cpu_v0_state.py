"""Wrong bookkeeping shows in the output, and engines leave nothing behind."""

import gc
import weakref

import pytest
import v0_engine as v0
from v0_engine import TOLERANCE, torch

from conformance.backends.cpu_v0.kernels import kv_cache, mamba

PROMPTS = v0.prompts_of(9, 9)


def mamba_tensors(engine):
    cache = v0.model_of(engine).mamba_cache
    # A bare pair at first; then inside a manager, which later hides it behind a property.
    if isinstance(cache, tuple):
        return cache
    return cache.cache if hasattr(cache, "cache") else cache.mamba_cache


def conv_state(engine):
    return mamba_tensors(engine)[0]


def ssm_state(engine):
    return mamba_tensors(engine)[1]


def kv_blocks(engine):
    return v0.worker_of(engine).gpu_cache[0][0]


@pytest.mark.parametrize("locate", [conv_state, ssm_state, kv_blocks])
def test_state_in_the_wrong_place_changes_the_output(locate):
    engine = v0.start()
    v0.add(engine, PROMPTS)
    engine.step()
    cache = locate(engine)
    with torch.inference_mode():
        # In all three, the second axis is that of the slots or blocks.
        cache.copy_(cache.roll(1, dims=1))
    assert v0.distance_from_reference(v0.finish(engine)) > 100 * TOLERANCE


def test_padding_slot_writes_no_mamba_state():
    states = torch.zeros(3, 2, 3)
    slots = torch.tensor([1, -1], dtype=torch.int32)
    mamba.causal_conv1d_update(
        torch.ones(2, 2), states, torch.ones(2, 4), None, None, conv_state_indices=slots
    )
    assert states.sum((1, 2)).tolist() == [0, 2, 0]


def test_padding_slot_writes_no_keys():
    keys, values = torch.zeros(2, 2, 2, 1, 1)
    new = torch.ones(2, 1, 1)
    kv_cache.write_slots(new, new, keys, values, torch.tensor([-1, 2]), "auto")
    assert keys.flatten().tolist() == values.flatten().tolist() == [0, 0, 1, 0]


def test_unwritten_device_memory_is_the_same_every_time():
    assert torch.empty(64, device="cuda").tolist() == [1] * 64


def test_start_up_keeps_the_token_budget_and_creates_the_mamba_cache():
    engine = v0.start(max_num_batched_tokens=100)
    assert engine.scheduler_config.max_num_batched_tokens == 100
    assert len(mamba_tensors(engine)) == 2


def test_a_dropped_engine_is_freed(caplog):
    # pytest keeps log records, and vLLM logs a configuration that refers to the KV cache.
    caplog.set_level("ERROR", logger="vllm")
    engine = v0.start()
    v0.generate(engine, PROMPTS)
    held = [weakref.ref(v0.model_of(engine)), weakref.ref(v0.worker_of(engine).gpu_cache[0][0])]
    del engine
    gc.collect()
    assert [reference() for reference in held] == [None, None]
