"""How much a finding matters, as measured by replays. A field is None if it was not measured."""

from typing import Literal, NamedTuple

Caller = Literal["HTTP client", "Python code", "administrator", "network"]
Harm = Literal["wrong output", "crash", "stall", "leak", "bookkeeping"]
_CALLERS: tuple[Caller | None, ...] = (
    "HTTP client",
    None,
    "network",
    "Python code",
    "administrator",
)
_HARMS: tuple[Harm, ...] = ("wrong output", "crash", "stall", "leak", "bookkeeping")
# Rounding to float16 moves a logprob about as far.
_SLIGHT_SHIFT = 0.02


class Impact(NamedTuple):
    harm: Harm
    caller: Caller | None = None  # the least trusted who can cause it
    cuda_sizes: bool | None = None
    full_size: bool | None = None
    roomy_pool: bool | None = None
    instant_copies: bool | None = None  # only with offloading
    logprob_shift: float | None = None  # the greatest, at full size
    deployed_sizes: bool | None = None  # only with --config

    @property
    def is_realistic(self) -> bool:
        """Load can fill a pool of any size, but a stall that needs a tiny one is a corner case."""
        needs_tiny_pool = self.harm == "stall" and not self.roomy_pool
        is_slight = self.logprob_shift is not None and self.logprob_shift < _SLIGHT_SHIFT
        is_corner = needs_tiny_pool or is_slight or self.caller == "administrator"
        return bool(self.full_size) and not is_corner

    @property
    def rank(self) -> tuple[float, ...]:
        """The worst sorts first. Harm that was measured comes before harm that was not."""
        doubts = (self.cuda_sizes, self.instant_copies, self.roomy_pool).count(False)
        kind = not self.is_realistic, _HARMS.index(self.harm), _CALLERS.index(self.caller)
        return *kind, -(self.logprob_shift or 0), doubts
