"""A post is one place in a campaign. A worker fills it, and another if that one is lost."""

import os
import re
import secrets
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from random import Random

import execnet
import psutil

from conformance.campaign.order import News, Order
from conformance.engines import EngineError
from conformance.findings import Finding, Result, Signature, Violation
from conformance.trace.errors import BadInput, shown
from conformance.trace.model import Trace

_BYTES_FOR_EACH_WORKER = 2 << 30
_MOST_FAILED_STARTS = 3
_LOSSES = {
    "exit": "a worker's process ended, or the link to it did",
    "hang": "a worker stopped answering, and was ended",
}


def local_specs(workers: int | None, devices: int, devices_each: int) -> list[str]:
    """xdist's name for each worker on this machine. With no devices, they share the cores."""
    if not devices:
        fitting = psutil.virtual_memory().available // _BYTES_FOR_EACH_WORKER
        cores = len(os.sched_getaffinity(0))
        return ["popen"] * (max(1, min(cores, fitting)) if workers is None else workers)
    workers = max(1, devices // devices_each) if workers is None else workers
    if workers * devices_each > devices:
        raise BadInput(
            f"{workers} workers need {workers * devices_each} GPUs, and there are {devices}"
        )
    if workers <= 1:
        return ["popen"] * workers
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(devices)))
    share = devices // workers
    groups = (names[index * share : (index + 1) * share] for index in range(workers))
    return [f"popen//env:CUDA_VISIBLE_DEVICES={','.join(group)}" for group in groups]


def given_specs(given: Iterable[str]) -> list[str]:
    """With `3*popen` written out."""
    specs = []
    for spelled in given:
        times = re.match(r"([0-9]{1,4})\*", spelled)
        spec = spelled[times.end() if times else 0 :].strip()
        try:
            parts = execnet.XSpec(spec)
        except (AttributeError, IndexError, ValueError) as error:
            raise BadInput(f"{shown(spelled)}: {error}") from None
        if not (parts.popen or parts.ssh or parts.socket or parts.vagrant_ssh):
            raise BadInput(f"{shown(spelled)} has none of popen, ssh=HOST and socket=HOST:PORT")
        specs += [spec] * (int(times[1]) if times else 1)
    return specs


class Post:
    def __init__(self, number: int, spec: str, order: Order) -> None:
        self.number, self.spec = number, spec
        self.news: News | None = None
        self.error: Exception | None = None
        self.is_done = False
        self.replayed: list[Path] = []
        self._order = replace(order, name=secrets.token_hex(16))
        self._results: list[Result] = []  # of the workers that were lost
        self._seconds_spent = 0.0
        self._workers = self._failed_starts = 0
        self._loss: Finding | None = None

    @property
    def results(self) -> list[Result]:
        return self._results + ([self.news.result] if self.news and self.news.result else [])

    @property
    def seconds(self) -> float:
        return self._seconds_spent + (
            self.news.result.seconds if self.news and self.news.result else 0
        )

    def next_order(self) -> Order:
        order, place = self._order, (self.number, self._workers)
        self._workers += 1
        return replace(
            order,
            seconds=0 if self.is_done else order.seconds - self._seconds_spent,
            seed=Random(f"{order.seed} {place}").getrandbits(64) if any(place) else order.seed,
        )

    def hear(self, news: News) -> None:
        before = self.news.replayed if self.news else 0
        self.replayed += [path for path, _ in self._order.earlier[before : news.replayed]]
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

    def lose_worker(self, how: str | None, silent_seconds: float = 0.0) -> None:
        """With no `how`, the worker was not at fault."""
        news, self._seconds_spent = self.news, self.seconds + silent_seconds
        self.news = None
        if news and news.result:
            self._results.append(result := news.result)
            self._order = replace(self._order, earlier=self._order.earlier[news.replayed :])
            if how:
                self._loss = self._finding(how)
                result.findings.append(self._loss)
        if news and news.result and news.result.transitions:
            self._failed_starts = 0
        elif (failed := self._failed_starts + 1) < _MOST_FAILED_STARTS:
            self._failed_starts = failed
        else:
            self.give_up(EngineError(f"its worker was lost {failed} times before it had searched"))

    def _finding(self, how: str) -> Finding:
        signature = Signature("no-crash", how, "a campaign's worker")
        finding = Finding(Violation(signature, _LOSSES[how]), Trace(()), first_seen_s=self.seconds)
        reasons = (entry.reason for entry in self._order.known if entry.signature == signature)
        finding.known_as = next(reasons, None)
        return finding
