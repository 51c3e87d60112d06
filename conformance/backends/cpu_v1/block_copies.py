"""Copies between cache blocks, by the branch that vLLM takes on CUDA, where a release has one.

That branch asserts what the other does not, so it decides whether a bug is a crash.
"""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from vllm.v1.worker import utils

from conformance.backends.cpu_v1 import transfers
from conformance.backends.patching import replace
from conformance.probes.names import has

HAS_CUDA_BRANCH = has("v1.worker.utils._copy_runs_kernel")


class _Kernel:
    def __getitem__(self, grid: object) -> Callable[..., None]:
        return _copy_runs


def _copy_runs(runs: torch.Tensor, count: int, WORD: Any, BLOCK: int) -> None:
    for source, target, words in runs.T.tolist():
        size = words * WORD.primitive_bitwidth // 8
        for address in (source, target):
            transfers.storage_at(address, size)
        ctypes.memmove(target, source, size)


def install() -> None:
    if HAS_CUDA_BRANCH:
        replace(utils, _copy_runs_kernel=_Kernel())


def rehearse(copies: Any, blocks: int) -> None:
    """For a worker with no cache: put them through vLLM's function, with a byte for a block."""
    if copies and HAS_CUDA_BRANCH:
        utils.copy_kv_cache_blocks_inplace([_tiny_cache(blocks)], blocks, copies)


@lru_cache(maxsize=2)
def _tiny_cache(blocks: int) -> torch.Tensor:
    transfers.allow_copies(cache := torch.zeros(blocks, 1, dtype=torch.uint8))
    return cache
