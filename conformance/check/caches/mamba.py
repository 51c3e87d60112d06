"""Mamba: one state for a whole prefix, in one block.

A state stays in its block, or, so that it can be cached, moves from block to block as its sequence
grows. The layer reads every state before it writes any.

A request may hold one block, and one for each draft. Where the state moves, it may also keep the
last full block for the cache, and each decision in flight needs one more, or two if it can save a
checkpoint. A session's next input starts behind the drafts' blocks of its last answer, which are
freed only as that input is computed.
"""

from collections.abc import Iterable

from conformance.check.block_contents import Content, Memory, Sequence, Span
from conformance.check.caches.base import Cache, Misses, Need, Sizes, Task
from conformance.check.requests import Request
from conformance.observation.profile import Checkpoints

STATE, CHECKPOINT = "state", "checkpoint"


class FixedState(Cache):
    kind = "fixed state"
    layer = "Mamba"
    holds = "Mamba state"
    grows = False

    def most_blocks(self, request: Request) -> int:
        return 1 + self.profile.lookahead

    def blocks_to_start(self, sizes: Sizes) -> int:
        return (2 + bool(self.details) if sizes.is_caching else 1) + sizes.drafts

    def hit_needs(self, length: int) -> Iterable[Need]:
        return [Need(self._column_for(length), length - 1, length)] if length else []

    def admit(self, sequence: Sequence) -> None:
        table = sequence.tables[self.index]
        table.column = self._column_for(0)
        for need in self.hit_needs(sequence.computed):
            table.column = need.column

    def read_first(self, memory: Memory, tasks: list[Task]) -> Misses:
        misses, group = [], self.index
        for task in tasks:
            if length := task.start:
                sequence = task.sequence
                table = sequence.tables[group]
                block = table.block(table.column)
                if not memory.has(block, group, sequence, length - 1, length) or (
                    # It goes on from tokens that it never had, and finds the state of others.
                    length > len(sequence.tokens) and memory.content(block).spans
                ):
                    misses.append((task, Need(table.column, 0, length)))
        return misses

    def write(self, memory: Memory, tasks: list[Task]) -> None:
        for task in tasks:
            sequence, _, end, drafts, _ = task
            # The state after each draft goes in a column of its own, and the accepted one is used.
            first, certain = self._column_for(end), end - drafts
            self._save(memory, sequence, first, certain)
            for draft in range(1, drafts + 1):
                self._save(memory, sequence, first + draft, certain + draft)
            sequence.tables[self.index].column = first + sequence.computed - certain
            if drafts or self.details:
                self._save_for_cache(memory, task, first)

    def _column_for(self, length: int) -> int:
        return 0

    def _save_for_cache(self, memory: Memory, task: Task, first: int) -> None:
        """A state that stays is never cached."""

    def _save(
        self,
        memory: Memory,
        sequence: Sequence,
        column: int,
        length: int,
        writes: tuple[str, ...] = (STATE,),
    ) -> None:
        if block := sequence.tables[self.index].block(column):
            is_of_use = length <= sequence.computed and length <= len(sequence.tokens)
            spans = (Span(length - 1, length, sequence.tokens),) if is_of_use else ()
            memory.write(sequence.name, block, Content(self.index, spans, writes))


class MovingState(FixedState):
    kind = "moving state"
    details: Checkpoints | None

    def most_blocks(self, request: Request) -> int:
        drafts = self.profile.lookahead * (2 if request.call.answered else 1)
        return 2 + drafts + self.profile.in_flight * (2 if self.details else 1)

    def prepare(self, memory: Memory, tasks: list[Task]) -> None:
        for task in tasks:
            table, column = task.sequence.tables[self.index], self._column_for(task.end)
            source, target = table.block(table.column), table.block(column)
            if column > table.column and source and target:
                memory.put(target, memory.content(source), source)
                table.column = column

    def save_checkpoint(self, memory: Memory, task: Task, offset: int, block: int) -> None:
        sequence, length = task.sequence, task.start + offset
        is_computed = task.start < length <= min(task.end - task.drafts, len(sequence.tokens))
        spans = (Span(length - 1, length, sequence.tokens),) if is_computed else ()
        memory.write(sequence.name, block, Content(self.index, spans, (CHECKPOINT,)))

    def _column_for(self, length: int) -> int:
        return (length - 1) // self.block_size

    def _save_for_cache(self, memory: Memory, task: Task, first: int) -> None:
        sequence, start, end, drafts, _ = task
        size, table = self.block_size, sequence.tables[self.index]
        if drafts:
            if (boundary := sequence.computed // size * size) >= end - drafts:
                self._save(memory, sequence, boundary // size - 1, boundary)
                if boundary // size - 1 == first:
                    table.column = first
        elif (rule := self.details) and not rule.are_ordered and first - 1 >= start // size:
            position = (end - (rule.grid if rule.drops_one else 1)) // rule.grid * rule.grid
            if (
                start % rule.start_grid == 0
                and position - start >= rule.start_grid
                and (position - start) % rule.stride == 0
            ):
                is_on_state = table.block(first) == table.block(first - 1)
                writes = (STATE, CHECKPOINT) if is_on_state else (CHECKPOINT,)
                self._save(memory, sequence, first - 1, position, writes)
