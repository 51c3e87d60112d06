"""A campaign's record of one shard: its results, its remaining budget and its lost processes."""

import secrets
from dataclasses import replace
from pathlib import Path
from random import Random

from conformance.campaign.journal import Journal
from conformance.campaign.messages import News, Order
from conformance.check.violations import Signature, Violation
from conformance.errors import EngineError
from conformance.findings.results import Finding, Result
from conformance.trace.model import Trace

_MOST_FAILED_STARTS = 3
_LOSSES = {
    "exit": "a shard's process ended, or the link to it did",
    "hang": "a shard's process stopped answering, and was ended",
}


class Shard:
    def __init__(self, number: int, spec: str, order: Order) -> None:
        self.number, self.spec = number, spec
        self.news: News | None = None
        self.error: Exception | None = None
        self.is_done = False
        self.replayed: list[Path] = []
        self._order = replace(order, name=secrets.token_hex(16))
        self._results: list[Result] = []  # of the processes that were lost
        self._seconds_spent = 0.0
        self._processes = self._failed_starts = 0
        self._loss: Finding | None = None

    @property
    def results(self) -> list[Result]:
        return self._results + ([self.news.result] if self.news and self.news.result else [])

    @property
    def seconds(self) -> float:
        return self._seconds_spent + (
            self.news.result.seconds if self.news and self.news.result else 0
        )

    @property
    def journal(self) -> Journal:
        """It exists only if the shard runs on this machine."""
        return Journal(self._order.name)

    def next_order(self) -> Order:
        order, place = self._order, (self.number, self._processes)
        self._processes += 1
        return replace(
            order,
            seconds=order.seconds - self._seconds_spent,
            transitions=order.transitions - sum(result.transitions for result in self._results),
            seed=Random(f"{order.seed} {place}").getrandbits(64) if any(place) else order.seed,
        )

    def hear(self, news: News) -> None:
        before = self.news.replayed if self.news else 0
        ran = (place for place in range(before, news.replayed) if place not in news.unplayable)
        self.replayed += [self._order.earlier[place][0] for place in ran]
        self.news = news
        if news.legacy and self._loss:
            trace, stacks = news.legacy
            self._loss.trace = trace or self._loss.trace
            self._loss.violation = replace(self._loss.violation, detail=stacks)
            self._loss = None
        if news.is_last:
            self.is_done, self.error = True, self.error or news.error

    def give_up(self, error: Exception) -> None:
        self.is_done, self.error = True, self.error or error

    def lose_process(self, how: str, silent_seconds: float) -> None:
        news, self._seconds_spent = self.news, self.seconds + silent_seconds
        self.news = None
        if news and news.result:
            self._results.append(result := news.result)
            self._order = replace(self._order, earlier=self._order.earlier[news.replayed :])
            self._loss = self._finding(how)
            result.findings.append(self._loss)
        if news and news.result and news.result.transitions:
            self._failed_starts = 0
        elif (failed := self._failed_starts + 1) < _MOST_FAILED_STARTS:
            self._failed_starts = failed
        else:
            self.give_up(EngineError(f"its process was lost {failed} times before it had searched"))

    def _finding(self, how: str) -> Finding:
        # Users' known-findings files hold this cause, so it keeps the older word "worker".
        signature = Signature("no-crash", how, "a campaign's worker")
        finding = Finding(Violation(signature, _LOSSES[how]), Trace(()), first_seen_s=self.seconds)
        reasons = (entry.reason for entry in self._order.known if entry.signature == signature)
        finding.known_as = next(reasons, None)
        finding.is_ours = not finding.known_as
        return finding
