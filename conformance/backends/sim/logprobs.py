"""Made-up logprobs, in the shapes that the real runner sends. Each follows from its token."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors


def _logprobs_of(tokens: Any) -> Any:
    return -(tokens % 8 + 1) / 8


def _rows(tokens: Sequence[int], likeliest: int) -> tuple[Any, Any, Any]:
    """The token, and then the likeliest ones, of which it is the first."""
    ranks = numpy.array([0, *range(likeliest)])
    own = numpy.array(tokens, dtype=numpy.int32).reshape(-1, 1)
    logprobs = (_logprobs_of(own) - ranks).astype(numpy.float32)
    return (own + ranks) % 256, logprobs, numpy.ones(len(tokens), dtype=numpy.int32)


def of_sampled(sampled: Sequence[Sequence[int]], likeliest: int) -> Any:
    """If one request of a batch asks for them, all have rows."""
    tokens = [token for each in sampled for token in each]
    return LogprobsLists(*_rows(tokens, likeliest), list(accumulate(map(len, sampled), initial=0)))


def of_prompt(scored: Sequence[int], likeliest: int) -> Any:
    return LogprobsTensors(*map(torch.from_numpy, _rows(scored, likeliest)))


def of_chosen(rows: Any) -> Any:
    return torch.from_numpy(_logprobs_of(rows).astype(numpy.float32))
