"""Cross-attention: the keys and values of an encoder's output, in blocks that are never shared.

They are written once, as a request is admitted, and every later step reads all of them. Its
`details` are the length of that output.
"""

from collections.abc import Iterable

from conformance.check.block_contents import Content, Memory, Span
from conformance.check.caches.base import Cache, Misses, Need, Sizes, Task
from conformance.check.requests import Request


class CrossAttention(Cache):
    kind = layer = "cross-attention"
    holds = "encoder output"
    grows = False
    cuda_block = 16

    def most_blocks(self, request: Request) -> int:
        return self._blocks

    def blocks_to_start(self, sizes: Sizes) -> int:
        """vLLM asks for room for all that its encoder may take in a step."""
        return -(-max(int(self.details), sizes.tokens_in_flight) // sizes.block)

    def hit_needs(self, length: int) -> Iterable[Need]:
        """The prompt stands for the clip, which follows from it."""
        return [Need(column, 0, length) for column in range(self._blocks) if length]

    def write(self, memory: Memory, tasks: list[Task]) -> None:
        for sequence, *_, sent in (task for task in tasks if task.is_admission):
            table = sequence.tables[self.index]
            table.column = sent
            for block in filter(None, table.blocks):
                own = Content(self.index, (Span(0, sent, sequence.tokens),))
                memory.write(sequence.name, block, own)

    def read_last(self, memory: Memory, tasks: list[Task]) -> Misses:
        return [
            (task, need)
            for task in tasks
            for table in [task.sequence.tables[self.index]]
            for need in self.hit_needs(table.column)
            if not memory.has(table.block(need.column), self.index, task.sequence, 0, need.end)
        ]

    @property
    def _blocks(self) -> int:
        return -(-int(self.details) // self.block_size)
