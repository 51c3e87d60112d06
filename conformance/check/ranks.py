"""What lies between data-parallel ranks. Each rank has a ledger of its own."""

from collections.abc import Sequence

from conformance.check.ledger import Ledger
from conformance.check.requests import Phase
from conformance.observation.calls import WAIT, AddRequest, EngineCall, Pause, Step
from conformance.observation.events import Admitted, Called, Cleared, Observation
from conformance.observation.ranks import IDLE, READY, RanksSeen, RankState

_SPARE_STEPS = 8


class Ranks:
    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        self.ledgers, self._profile = ledgers, ledgers[0].profile
        at_rest = (RankState(IDLE, False, False, 0),) * len(ledgers)
        self.seen = self.before = RanksSeen(at_rest, (), False, None, (0,) * len(ledgers), False)
        self.homes: dict[str, int] = {}  # the rank of each ID's latest use
        self.pause: Pause | None = None  # that has yet to be answered
        self.calm_steps = [0] * len(ledgers)  # since any request advanced, came or ended
        self._stage = False, False
        # Of the latest transition.
        self.op: EngineCall = Step()
        self.strays: list[tuple[str, int]] = []  # a request, and a rank that it is not due on
        self.have_reset: set[int] = set()
        self._wanted: int | None = None

    @property
    def is_at_rest(self) -> bool:
        """Nothing will happen unless a client or the operator calls."""
        return not self.seen.in_transit and all(rank.at == IDLE for rank in self.seen.ranks)

    @property
    def is_deadlocked(self) -> bool:
        """Ranks that wait in the same collective have been let through it."""
        ranks = self.seen.ranks
        can_move = self.seen.in_transit or any(rank.at == READY for rank in ranks)
        return not can_move and any(rank.is_blocked for rank in ranks)

    @property
    def is_overdue(self) -> bool:
        """The ranks have agreed twice since then on whether to go on."""
        return max(self.calm_steps) > 2 * self._profile.wave_interval + _SPARE_STEPS

    @property
    def has_work(self) -> bool:
        """Of the kind that may keep a wave or a pause from its end."""
        return any(map(self._has_work, self.ledgers))

    def is_excused(self, part: Observation) -> bool:
        """A pause ends on all ranks together, so one that has done its part may step in vain."""
        ledger, is_step = self.ledgers[part.rank], _is_of(part, Step)
        return (
            is_step
            and self._profile.wave_interval > 0
            and ledger.paused
            and not self._has_work(ledger)
        )

    def _has_work(self, ledger: Ledger) -> bool:
        if ledger.is_transferring or ledger.in_phase[Phase.AWAITING]:
            return True
        if not ledger.paused:
            return bool(ledger.live())
        is_draining = self.pause and self.pause.mode == WAIT
        return bool(is_draining and ledger.running())

    def begin(self, op: EngineCall, wanted: int | None) -> None:
        """`wanted` is the rank that an add has asked for."""
        self.op, self._wanted, self.strays, self.have_reset = op, wanted, [], set()
        self.pause = op if isinstance(op, Pause) else self.pause

    def admits(self, part: Observation) -> bool:
        """Whether a rank's ledger can follow that part."""
        names = [each.name for each in part.events if type(each) is Admitted]
        is_add = _is_of(part, AddRequest)
        if not is_add or self._wanted not in (None, part.rank):
            self.strays += ((name, part.rank) for name in names)
        return is_add or not names

    def follow(self, part: Observation) -> None:
        """Once its rank's ledger has."""
        last = self.ledgers[part.rank].last
        if type(last.op) is AddRequest and not last.failure:
            self.homes[last.op.facts.id] = part.rank
        if Cleared(True) in part.events:
            self.have_reset.add(part.rank)
        if last.advanced or last.ended or last.call or isinstance(last.op, Pause):
            self.calm_steps = [0] * len(self.ledgers)
        elif type(last.op) is Step and self.seen.ranks[part.rank].at != IDLE:
            self.calm_steps[part.rank] += 1

    def end(self, seen: RanksSeen) -> None:
        self.before, self.seen = self.seen, seen
        self.pause = self.pause if seen.is_calling else None
        was, self._stage = self._stage, (seen.is_wave_on, self.has_work)
        if seen.in_transit or was != self._stage or self.is_at_rest:
            self.calm_steps = [0] * len(self.ledgers)


def _is_of(part: Observation, call: type) -> bool:
    return type(called := part.events[0]) is Called and type(called.op) is call
