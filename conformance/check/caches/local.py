"""Attention over recent positions only: a sliding window, or the chunk that a position is in.

Blocks that no position will read again go back to the pool while the request runs. It may hold
those that the decisions in flight read, since they are freed only once an output has come.
"""

from conformance.check.caches.attention import Attention
from conformance.check.caches.base import Sizes
from conformance.check.requests import Request


class Local(Attention):
    """Its `details` are the length of the window or chunk."""

    def most_blocks(self, request: Request) -> int:
        # A decision may begin after drafts that are then rejected.
        settled = min(request.starts, default=0) - self.profile.lookahead * self.profile.in_flight
        if request.call.answered:
            # Steps past the end of its last answer are in flight too, though they are dropped.
            settled -= self.profile.in_flight - 1
        return super().most_blocks(request) - self.first_read(max(0, settled)) // self.block_size

    def may_hold_none(self, request: Request) -> bool:
        """Whether its next position reads no earlier one, however many drafts were rejected."""
        earliest = max(1, request.reached - self.profile.lookahead * self.profile.in_flight)
        return any(self.first_read(each) == each for each in range(earliest, request.reached + 1))

    def blocks_to_start(self, sizes: Sizes) -> int:
        recent = self.details + sizes.tokens_in_flight
        return 1 + super().blocks_to_start(sizes._replace(length=min(sizes.length, recent)))


class SlidingWindow(Local):
    kind = "sliding window"

    def first_read(self, position: int) -> int:
        return max(0, position + 1 - int(self.details))


class ChunkedLocal(Local):
    kind = "chunked local"

    def first_read(self, position: int) -> int:
        return position - position % int(self.details)
