"""Made-up logprobs, in the shapes that the real runner sends. Each follows from its token."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

_UNLIKELY, _LOW_RANK = -9.0, 99


def _logprobs_of(tokens: Any) -> Any:
    return -(tokens % 8 + 1) / 8


def _rows(tokens: Sequence[int], likeliest: int) -> tuple[Any, Any, Any]:
    """The token, and then the likeliest ones, of which it is the first."""
    ranks = numpy.array([0, *range(likeliest)])
    own = numpy.array(tokens, dtype=numpy.int32).reshape(-1, 1)
    logprobs = (_logprobs_of(own) - ranks).astype(numpy.float32)
    return (
        ((own + ranks) % 256).astype(numpy.int32),
        logprobs,
        numpy.ones(len(tokens), dtype=numpy.int32),
    )


def of_sampled(sampled: Sequence[Sequence[int]], likeliest: int, asking: Sequence[Any]) -> Any:
    """If one request of a batch asks for them, all have rows."""
    tokens, logprobs, ranks = _rows([token for each in sampled for token in each], likeliest)
    starts = list(accumulate(map(len, sampled), initial=0))
    # No value may depend on how many another request of the batch asks for.
    places = numpy.arange(1, likeliest + 1)
    for (start, end), request in zip(pairwise(starts), asking, strict=True):
        for row in range(start, end) if request.samples_at_random else ():
            if tokens[row, 0] % 2:
                # Then the token is not among the likeliest.
                tokens[row, 1:] = (tokens[row, 1:] + 1) % 256
                logprobs[row, 1:] = logprobs[row, 0] * places / (places + 1)
                ranks[row] = _LOW_RANK
        if own := request.named:
            rows, columns = slice(start, end), slice(1, 1 + len(own))
            tokens[rows, columns] = own
            is_sampled = tokens[rows, columns] == tokens[rows, :1]
            logprobs[rows, columns] = numpy.where(is_sampled, logprobs[rows, :1], _UNLIKELY)
    return LogprobsLists(tokens, logprobs, ranks, starts)


def of_prompt(scored: Sequence[int], likeliest: int) -> Any:
    return LogprobsTensors(*map(torch.from_numpy, _rows(scored, likeliest)))


def of_chosen(rows: Any) -> Any:
    return torch.from_numpy(_logprobs_of(rows).astype(numpy.float32))
