"""Data-parallel ranks agree on where each request lives, on each wave, and on the operator's calls.

A request is admitted on one rank alone, and on the one that it asked for, if any. Each rank has a
ledger of its own, so an abort that misses that rank is for `request-records` to report. No rank
waits in a collective that the others will never join. A wave ends, and a pause is answered, within
two of the ranks' intervals of the last work that they wait for. Once a pause, a sleep or a wake-up
has been answered, every rank is in that state, and no paused rank runs the model. Nor does one that
sleeps, whatever it is asked. A reset that is reported as done was done on every rank. At rest, the
balancer counts no request and knows that the wave is over.

Not checked: which rank the balancer picks, and on `sim` the collectives inside a forward pass.
"""

from collections.abc import Iterator

from conformance.check.ranks import Ranks
from conformance.check.violations import Signature, Violation
from conformance.observation.calls import DeliverMessages, Pause, ResetPrefixCache
from conformance.observation.ranks import IDLE


def check(ranks: Ranks) -> Iterator[Violation]:
    for name, rank in ranks.strays:
        message = f'"{name}" was admitted on rank {rank}, where it does not belong'
        yield _violation("stray", "a request is admitted on another rank", message)
    yield from _of_waves(ranks)
    for number, (was, now) in enumerate(zip(ranks.before.ranks, ranks.seen.ranks, strict=True)):
        if was.is_asleep and now.is_asleep and now.passes > was.passes:
            message = f"rank {number} begins a forward pass while its memory is given back"
            yield _violation("asleep", "a sleeping rank runs the model", message)
    if not ranks.seen.is_calling:
        yield from _of_operator(ranks)
    # The coordinator has then told the front end all that it knows.
    if isinstance(ranks.op, DeliverMessages) and ranks.is_at_rest:
        yield from _of_balancer(ranks)


def _of_waves(ranks: Ranks) -> Iterator[Violation]:
    states, is_calling = ranks.seen.ranks, ranks.seen.is_calling
    places = [each.at if each.at == IDLE else f"in {each.at}" for each in states]
    where = ", and ".join(f"rank {number} is {place}" for number, place in enumerate(places))
    if ranks.is_deadlocked:
        cause = f"ranks are {' and '.join(sorted(set(places)))}"
        yield _violation("stalled", cause, f"{where}, with no message on its way")
    elif is_calling and (ranks.is_at_rest or (ranks.is_overdue and not ranks.has_work)):
        cause = f"a {'pause' if ranks.pause else 'call'} is never answered"
        yield _violation("stalled", cause, f"{cause}, and no request advances")
    elif ranks.is_overdue and not ranks.has_work:
        message = f"the ranks have taken {max(ranks.calm_steps)} steps with nothing to do"
        yield _violation("livelock", "a wave never ends", message)


def _of_operator(ranks: Ranks) -> Iterator[Violation]:
    seen, before = ranks.seen, ranks.before
    for number, (ledger, state) in enumerate(zip(ranks.ledgers, seen.ranks, strict=True)):
        for what, is_due, is_so in (
            ("paused", ledger.paused, state.is_paused),
            ("asleep", bool(ledger.asleep), state.is_asleep),
        ):
            if is_due != is_so:
                how = f"{'not' if is_due else 'still'} {what}"
                message = f"the operator's call has returned, and rank {number} is {how}"
                yield _violation("split", f"a rank is {how}", message)
        was_answered = not (before.is_calling or isinstance(ranks.op, Pause))
        has_run = state.is_blocked or (was_answered and state.passes > before.ranks[number].passes)
        if ledger.paused and has_run:
            message = f"the pause has been answered, and rank {number} goes on with the wave"
            yield _violation("early-answer", "a paused rank runs the model", message)
    missed = set(range(len(seen.ranks))) - ranks.have_reset
    if isinstance(ranks.op, ResetPrefixCache) and seen.answer and missed:
        message = f"the reset is reported as done, and rank {min(missed)} has kept its cache"
        yield _violation("split", "a reset misses a rank", message)


def _of_balancer(ranks: Ranks) -> Iterator[Violation]:
    is_empty = not any(ledger.live() or ledger.paused for ledger in ranks.ledgers)
    if is_empty and any(loads := ranks.seen.loads):
        message = f"every request has ended, and the balancer still counts {loads}"
        yield _violation("stale", "the balancer counts a request that has ended", message)
    if ranks.seen.is_wave_on:
        message = "every rank is idle, and the front end takes the wave to be on"
        yield _violation("stale", "the end of a wave is not heard of", message)


def _violation(kind: str, cause: str, message: str) -> Violation:
    return Violation(Signature("rank-agreement", kind, cause), message)
