"""A kernel run over NumPy does what it does in Triton's own interpreter."""

import v1_engine  # isort: skip  (Triton must be imported after the backend is installed.)

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from conformance.backends.cpu_v1 import interpreter


def memory_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def test_every_launch_of_a_real_run(monkeypatch):
    compared = set()

    def run_both(kernel, *args, grid, warmup, **kwargs):
        tensors = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor)]
        tensors += reached_by_address
        memories = list({t.untyped_storage().data_ptr(): memory_of(t) for t in tensors}.values())
        before = [memory.clone() for memory in memories]
        interpreter.run_with_triton(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        expected = [tensor.clone() for tensor in tensors]
        for memory, saved in zip(memories, before, strict=True):
            memory.copy_(saved)
        # This raises for a kernel that would be left to Triton, which would cost most of the speed.
        interpreter.run_with_numpy(kernel, *args, grid=grid, **kwargs)
        for actual, wanted in zip(tensors, expected, strict=True):
            if not torch.equal(actual, wanted):
                torch.testing.assert_close(actual, wanted, equal_nan=True, msg=kernel.__name__)
        compared.add(kernel.__name__)

    settings = {"enable_prefix_caching": True, "max_num_batched_tokens": 12}
    with v1_engine.running("nemotron-h", num_gpu_blocks_override=32, **settings) as engine:
        runner = v1_engine.runner_of(engine)
        tables = runner.block_tables
        layers = engine.vllm_config.compilation_config.static_forward_context.values()
        caches = [layer.kv_cache for layer in layers]
        reached_by_address = [
            *(table.gpu for table in tables.block_tables),
            *tables.input_block_tables,
            *(t for c in caches for t in ([c] if isinstance(c, torch.Tensor) else c)),
        ]
        monkeypatch.setattr(InterpretedFunction, "run", run_both)
        shared = v1_engine.prompt(10)
        forced = {"logit_bias": {5: 2.0}, "stop_token_ids": [5], "min_tokens": 2, "max_tokens": 4}
        v1_engine.add(engine, "a", shared, max_tokens=4, prompt_logprobs=1)
        v1_engine.add(engine, "b", v1_engine.prompt(7), temperature=0.8, seed=-3, **forced)
        v1_engine.finish(engine)
        v1_engine.generate(engine, [shared], max_tokens=3, allowed_token_ids=[4, 6])
    assert {
        "_apply_write_kernel",
        "_compute_slot_mappings_kernel",
        "_gumbel_sample_kernel",
        "_post_update_kernel",
        "_zero_kv_blocks_kernel",
        "precopy_mamba_align_fused_kernel",
    } <= compared


@triton.jit
def unlike_python(out, a, b):
    lanes = tl.arange(0, 2)
    alias = lanes
    alias += a
    flag = True
    tl.store(out + lanes, alias // b)
    tl.store(out + 2 + lanes, alias % b)
    tl.store(out + 4, a // b)
    tl.store(out + 5, a % b)
    tl.store(out + 6, a * 2147483647)
    tl.store(out + 7, tl.where(~flag, 1, 2))
    tl.store(out + 8, tl.load(out + 1_000_000_000, mask=a > 100, other=9))
    tl.store(out + 9, a.to(tl.uint32) >> 28)


@pytest.mark.parametrize(("a", "b"), [(-7, 2), (7, -2), (-8, -3), (6, 3)])
def test_where_triton_differs_from_python(a, b):
    actual, expected = torch.zeros(2, 10, dtype=torch.int64)
    interpreter.run_with_numpy(unlike_python, actual, a, b, grid=(1,))
    interpreter.run_with_triton(unlike_python, expected, a, b, grid=(1,), warmup=False)
    assert actual.tolist() == expected.tolist()


@triton.jit
def counts_programs(out):
    tl.store(out + 1, tl.load(out + 1) + 1)
    tl.atomic_max(out, tl.load(out) + 1)


def test_an_unsupported_kernel_runs_once_in_triton():
    out = torch.zeros(2, dtype=torch.int32)
    with pytest.raises(interpreter.Unsupported, match="atomic_max"):
        interpreter.run_with_numpy(counts_programs, out, grid=(3,))
    counts_programs[(3,)](out)
    assert out.tolist() == [3, 3]


@triton.jit
def fills(out, start):
    tl.store(out + start + tl.arange(0, 4), 1)


@pytest.mark.parametrize("start", [-1, 5])
def test_a_store_outside_the_tensor_raises_and_writes_nothing(start):
    out = torch.zeros(8, dtype=torch.int32)
    with pytest.raises(IndexError, match="illegal memory access"):
        interpreter.run_with_numpy(fills, out, start, grid=(1,))
    interpreter.run_with_numpy(fills, out, 4, grid=(1,))
    assert out.tolist() == [0] * 4 + [1] * 4


@triton.jit
def counts(out):
    lanes = tl.arange(0, 4)
    tl.atomic_add(out + lanes // 2, tl.cumsum(lanes) + tl.zeros_like(lanes), mask=lanes != 2)
    tl.store(out + 3, tl.atomic_add(out + 2, 5))


def test_atomic_additions_to_one_place_all_count():
    out = torch.tensor([10, 20, 30, 0], dtype=torch.int32)
    interpreter.run_with_numpy(counts, out, grid=(2,))
    assert out.tolist() == [12, 32, 40, 35]
