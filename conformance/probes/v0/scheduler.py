"""Turn what V0's scheduler and worker do into events."""

from collections.abc import Callable
from typing import Any

from conformance.observation.events import (
    Admitted,
    Deciding,
    Ended,
    Event,
    Executed,
    FreeCalled,
    IdsTaken,
    Preempted,
    Work,
)
from conformance.observation.snapshot import Pool
from conformance.probes.hooks import caller, watch
from conformance.probes.v0.blocks import watch_blocks

_REASONS = {
    "FINISHED_STOPPED": "stop",
    "FINISHED_LENGTH_CAPPED": "length",
    "FINISHED_ABORTED": "abort",
    "FINISHED_IGNORED": "ignored",
}


class SchedulerProbe:
    def __init__(self, scheduler: Any, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._live: dict[int, Any] = {}
        self._names: dict[int, str] = {}
        self._blocks = watch_blocks(scheduler.block_manager, emit)
        watch(scheduler, "add_seq_group", before=self._adding)
        watch(scheduler, "fork_seq", before=self._forking)
        watch(scheduler, "schedule", before=self._deciding)
        watch(scheduler, "_preempt", after=self._preempted)
        watch(scheduler, "get_and_reset_finished_requests_ids", after=self._ids_taken)
        watch(scheduler.block_manager, "free", before=self._freeing)

    def block_pools(self) -> list[Pool]:
        return self._blocks.pools(self._names)

    def note_endings(self) -> None:
        """Read from each request's status, which owes nothing to the finished IDs."""
        for key, group in list(self._live.items()):
            if group.is_finished():
                del self._live[key]
                self._emit(Ended(group.request_id, _REASONS[group.get_seqs()[-1].status.name]))

    def _adding(self, group: Any) -> None:
        self._live[id(group)] = group
        self._names.update((seq.seq_id, group.request_id) for seq in group.get_seqs())
        self._emit(Admitted(group.request_id))

    def _forking(self, parent: Any, child: Any) -> None:
        self._names[child.seq_id] = self._names[parent.seq_id]

    def _deciding(self) -> None:
        self.note_endings()
        self._emit(Deciding())

    def _preempted(self, _: object, group: Any, *__: object, **___: object) -> None:
        self._emit(Preempted(group.request_id))

    def _ids_taken(self, names: list[str]) -> None:
        if names:
            self._emit(IdsTaken(caller()))

    def _freeing(self, seq: Any) -> None:
        # A sampled child that ends on its first token is freed without ever having been forked.
        if seq.is_finished() and seq.seq_id in self._names:
            held = self._blocks.holds(seq.seq_id)
            by = caller(("free_seq",))
            self._emit(FreeCalled(self._names[seq.seq_id], seq.seq_id, held, by))


class WorkerProbe:
    """Delivery is observed at the model runner, the last stop before the Mamba cache."""

    def __init__(self, worker: Any, runner: Any, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._work: tuple[Work, ...] = ()
        watch(worker, "execute_model", before=self._receiving)
        watch(runner, "execute_model", before=self._executing)

    def _receiving(self, execute_model_req: Any) -> None:
        self._work = tuple(
            Work(
                group.request_id,
                # Under multi-step, some releases do not keep up the count once decoding starts.
                data.get_num_computed_tokens() if group.is_prompt else data.get_len() - 1,
                group.token_chunk_size,
                sequence=seq,
            )
            for group in execute_model_req.seq_group_metadata_list
            for seq, data in group.seq_data.items()
        )

    def _executing(self, model_input: Any, *_: object, **__: object) -> None:
        self._emit(Executed(tuple(model_input.finished_requests_ids or ()), self._work))
