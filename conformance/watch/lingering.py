"""Two leaks that a search sees by its drain and its trace, of which a server has neither."""

from collections.abc import Iterator
from typing import Any

from conformance.check.invariants import slot_count
from conformance.check.violations import Violation
from conformance.observation.snapshot import Pool


class DeferredFrees:
    """Each waits for the steps that were in flight, and at most for the next one too."""

    def __init__(self, scheduler: Any, in_flight: int) -> None:
        self._scheduler, self._most_steps = scheduler, in_flight + 1
        self._oldest, self._steps = None, 0

    def after_a_step_with_work(self, blocks: Pool) -> Iterator[Violation]:
        oldest = next(iter(self._scheduler.deferred_frees), None)
        self._steps = self._steps + 1 if oldest and oldest is self._oldest else 0
        self._oldest = oldest
        if oldest and self._steps == self._most_steps + 1:
            _, held = oldest
            yield slot_count.never_freed(blocks, tuple(each.block_id for each in held))


class EncoderOutputs:
    """What the worker was told to encode, and has not been told to drop."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._tokens: dict[str, int] = {}

    def clear(self) -> None:
        self._tokens.clear()

    def after_sending(self, decision: Any) -> Iterator[Violation]:
        for key in decision.free_encoder_mm_hashes:
            self._tokens.pop(key, None)
        for name, indices in decision.scheduled_encoder_inputs.items():
            request = self._scheduler.requests[name]
            for i in indices:
                self._tokens[request.mm_features[i].identifier] = request.get_num_encoder_embeds(i)
        room = self._scheduler.encoder_cache_manager.cache_size
        if decision.scheduled_encoder_inputs and (held := sum(self._tokens.values())) > room:
            self.clear()
            yield slot_count.kept_by_the_worker(held, room)
