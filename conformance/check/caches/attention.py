"""Full attention: keys and values for every position, in as many blocks as that takes.

A request may hold room for the tokens computed so far and those reserved ahead. The layer writes
before it reads, so a request may read what another computes in the same step.
"""

from collections.abc import Iterator

from conformance.check.block_contents import Content, Memory, Span
from conformance.check.caches.base import Cache, Misses, Need, Sizes, Task
from conformance.check.requests import Request


class Attention(Cache):
    kind = layer = "attention"
    holds = "keys and values"
    grows = True
    cuda_block = 16

    def most_blocks(self, request: Request) -> int:
        call, tokens = request.call, max(request.reached, request.loaded)
        if self.profile.reserves_prompt:
            tokens = max(request.furthest + 1, call.inputs[0])
        elif call.answered:
            # A session keeps its blocks from one input to the next.
            tokens = max(request.furthest, request.loaded)
        sequences = call.facts.n if len(call.requests) == 1 else 1
        return sequences * -(-(tokens + self.profile.lookahead) // self.block_size)

    def blocks_to_start(self, sizes: Sizes) -> int:
        return -(-sizes.length // sizes.block)

    def first_read(self, position: int) -> int:
        """The earliest position that this one attends to."""
        return 0

    def hit_needs(self, length: int) -> Iterator[Need]:
        return self._between(self.first_read(length), length)

    def _to_load(self, start: int, end: int) -> Iterator[Need]:
        return self._between(start, end)

    def _between(self, start: int, end: int) -> Iterator[Need]:
        while start < end:
            column = start // self.block_size
            edge = min(end, (column + 1) * self.block_size)
            yield Need(column, start, edge)
            start = edge

    def write(self, memory: Memory, tasks: list[Task]) -> None:
        size, group = self.block_size, self.index
        for sequence, start, end, _, _ in tasks:
            table, tokens = sequence.tables[group], sequence.tokens
            # A draft that was not accepted leaves nothing of use.
            accepted = min(sequence.computed, len(tokens))
            while start < end:
                column = start // size
                edge = min(end, (column + 1) * size)
                if block := table.block(column):
                    owner, spans, _ = memory.content(block)
                    if owner != group or not spans or spans[0][0] // size != column:
                        spans = ()
                    spans = _overwritten(spans, start, edge, min(edge, accepted), tokens)
                    memory.write(sequence.name, block, Content(group, spans), block)
                start = edge

    def read_last(self, memory: Memory, tasks: list[Task]) -> Misses:
        misses, group, size = [], self.index, self.block_size
        for task in tasks:
            sequence = task.sequence
            table = sequence.tables[group]
            first = max(self.first_read(task.start), table.sound * size)
            table.sound = first // size
            for need in self._between(first, sequence.computed):
                column, start, end = need
                if not memory.has(table.block(column), group, sequence, start, end):
                    misses.append((task, need))
                    break
                if end % size == 0 and end <= len(sequence.tokens):
                    memory.rely_on(table)
        return misses


def _overwritten(
    spans: tuple[Span, ...], start: int, end: int, good_end: int, tokens: list[int]
) -> tuple[Span, ...]:
    """From `start` to `end`, of which only the positions before `good_end` are of use."""
    if spans and good_end > start:
        first, last, written_from = spans[-1]
        if last == start and written_from is tokens:
            return (*spans[:-1], Span(first, good_end, tokens))
    before = [Span(s.start, min(s.end, start), s.tokens) for s in spans if s.start < start]
    after = [Span(max(s.start, end), s.end, s.tokens) for s in spans if s.end > end]
    written = [Span(start, good_end, tokens)] if good_end > start else []
    return (*before, *written, *after)
