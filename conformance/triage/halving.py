"""Halve a large engine's sizes and its trace, so that the pool fills and a replay ends sooner."""

from collections.abc import Iterator
from dataclasses import replace

from conformance.trace.model import Trace
from conformance.trace.ops import Add, Op, Step

_LENGTH, _POOL, _BLOCK, _BUDGET = _SIZES = (
    "max_model_len",
    "num_gpu_blocks_override",
    "block_size",
    "max_num_batched_tokens",
)
_SHORT_ENOUGH, _LEAST_BLOCK, _LEAST_BUDGET = 1024, 16, 256


def halved(trace: Trace) -> Iterator[Trace]:
    """Variants with half as many blocks, or with blocks of half the size."""
    sizes = {name: size for name in _SIZES if isinstance(size := trace.engine.get(name), int)}
    if sizes.get(_LENGTH, 0) <= _SHORT_ENOUGH or _POOL not in sizes:
        return
    shorter = {**trace.engine, _LENGTH: sizes[_LENGTH] // 2}
    if sizes.get(_BUDGET, 0) >= 2 * _LEAST_BUDGET:
        shorter[_BUDGET] = sizes[_BUDGET] // 2
    # The null block and Mamba's states do not halve.
    engines = [shorter | {_POOL: sizes[_POOL] // 2 + more} for more in (2, 4)]
    if sizes.get(_BLOCK, 0) >= 2 * _LEAST_BLOCK:
        engines.append(shorter | {_BLOCK: sizes[_BLOCK] // 2})
    for answers_too in (True, False):
        ops = tuple(_half_of(op, answers_too) for op in trace.ops)
        yield from (replace(trace, ops=ops, engine=engine) for engine in engines)


def _half_of(op: Op, answers_too: bool) -> Op:
    if isinstance(op, Step) and answers_too:
        return replace(op, times=-(-op.times // 2))
    if not isinstance(op, Add):
        return op
    most = -(-op.max_tokens // 2) if answers_too else op.max_tokens
    return replace(op, max_tokens=most, hash_ids=op.hash_ids[::2]).with_prompt(-(-op.prompt // 2))
