"""Scale a finding's trace from the search's small blocks up to the block sizes that users run."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from conformance.check.caches import caches_of
from conformance.check.violations import Signature
from conformance.observation.profile import Profile
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.budget import Budget
from conformance.run.replay import CANNOT_RUN, start_for
from conformance.trace.model import PRESETS, Settings, Trace
from conformance.trace.ops import Add, Append, Step
from conformance.trace.stretch import stretched
from conformance.triage.needs import still_shows, without_setting

# CUDA's attention kernels take multiples of this. A model without attention may have any size.
CUDA_BLOCK = 16
# What vLLM gives some hybrids, so that a block holds a Mamba state.
FULL_BLOCK = 528
# One replay of a larger trace would use up the budget for all variants.
_MOST_TOKENS, _MOST_STEPS = 40_000, 1_000


class NotTried(Exception):
    """The budget did not last for every variant, or none could run."""


def suits_cuda(profile: Profile) -> bool:
    return all(cache.block_size % cache.cuda_block == 0 for cache in caches_of(profile))


class Lifter:
    def __init__(
        self, engine: SupervisedEngine, trace: Trace, signature: Signature, budget: Budget
    ) -> None:
        self._engine, self._trace = engine, trace
        self._signature, self._budget = signature, budget
        try:
            start_for(engine, trace)
        except CANNOT_RUN:
            raise NotTried from None
        self._profile = engine.profile

    def to_cuda(self) -> Trace | None:
        """A trace that shows the finding at sizes that CUDA accepts. It may be the same trace."""
        if suits_cuda(self._profile):
            return self._trace
        sizes = self._sizes(CUDA_BLOCK)
        variants = list(stretched(*sizes))
        # Some bugs depend on a number of tokens, and not on a share of a block.
        variants += [each for each in stretched(*sizes, keeps_unit=True) if each not in variants]
        return self._first(variants)

    def to_full_size(self) -> Trace | None:
        """A trace that shows the finding at `FULL_BLOCK`, with its lengths scaled to match."""
        if self._profile.block_size >= FULL_BLOCK:
            return self._trace
        return self._first(list(stretched(*self._sizes(FULL_BLOCK))))

    def to_sizes(self, sizes: Settings) -> Trace:
        """The trace with as many of these sizes as it can take and still show the finding."""
        trace, block = self._trace, sizes["block_size"]
        assert isinstance(block, int)
        if block > self._profile.block_size:
            with suppress(NotTried):
                trace = self._first(list(stretched(*self._sizes(block)))) or trace
        for name, size in sizes.items():
            if trace.engine.get(name) != size:
                with suppress(NotTried):
                    trace = self._first(list(_resized(trace, name, size))) or trace
        return trace

    def _sizes(self, least: int) -> tuple[Trace, int, int, int]:
        block = self._profile.block_size
        times = -(-least // block)
        while block * times % CUDA_BLOCK:
            times += 1
        return self._trace, block, self._profile.max_model_len, times

    def _first(self, variants: list[Trace]) -> Trace | None:
        if not (quick := list(filter(_is_quick, variants))):
            raise NotTried
        for variant in quick:
            if self._budget.is_spent:
                raise NotTried
            if still_shows(self._engine, variant, self._signature):
                return variant
        return None


def _resized(trace: Trace, name: str, size: object) -> Iterator[Trace]:
    settings = {**trace.engine, name: size}
    if name == "max_model_len" and trace.model in PRESETS:
        overrides: Any = settings.get("hf_overrides", {})
        settings["hf_overrides"] = {**overrides, "max_position_embeddings": size}
    yield replace(trace, engine=settings)
    # vLLM refuses a pool that is too small for one request, and sizes one by itself.
    yield replace(trace, engine=without_setting(settings, "num_gpu_blocks_override"))


def _is_quick(trace: Trace) -> bool:
    adds = [single for op in trace.ops if isinstance(op, Add) for single in op.singles()]
    tokens = sum(add.n * add.prompt for add in adds)
    tokens += sum(op.prompt for op in trace.ops if isinstance(op, Append))
    steps = sum(op.times for op in trace.ops if isinstance(op, Step))
    return tokens <= _MOST_TOKENS and max([steps, *(a.max_tokens for a in adds)]) <= _MOST_STEPS
