"""A campaign's record of one shard: its results, its remaining budget and its lost processes."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from conformance.campaign.crash_log import CrashLog
from conformance.campaign.messages import ShardStatus, ShardTask
from conformance.check.violations import Signature, Violation
from conformance.errors import BadInput, EngineError
from conformance.findings.results import Finding, Result
from conformance.trace.model import Trace

_MOST_FAILED_STARTS = 3
_LOSSES = {
    "exit": "a shard's process ended, or the link to it did",
    "hang": "a shard's process stopped answering, and was ended",
}


class Shard:
    def __init__(self, number: int, spec: str, task: ShardTask) -> None:
        self.number, self.spec = number, spec
        self.status: ShardStatus | None = None
        self.error: Exception | None = None
        self.is_done = False
        self.replayed: list[Path] = []
        self._task = replace(task, name=secrets.token_hex(16))
        self._results: list[Result] = []  # of the processes that were lost
        self._seconds_spent = 0.0
        self._processes = self._failed_starts = 0
        self._loss: Finding | None = None

    @property
    def results(self) -> list[Result]:
        return self._results + ([self.status.result] if self.status and self.status.result else [])

    @property
    def seconds(self) -> float:
        return self._seconds_spent + (
            self.status.result.seconds if self.status and self.status.result else 0
        )

    @property
    def crash_log(self) -> CrashLog:
        """It exists only if the shard runs on this machine."""
        return CrashLog(self._task.name)

    def next_task(self) -> ShardTask:
        task, place = self._task, (self.number, self._processes)
        self._processes += 1
        return replace(
            task,
            seconds=task.seconds - self._seconds_spent,
            transitions=task.transitions - sum(result.transitions for result in self._results),
            seed=Random(f"{task.seed} {place}").getrandbits(64) if any(place) else task.seed,
        )

    def update(self, status: ShardStatus) -> None:
        before = self.status.replayed if self.status else 0
        ran = (place for place in range(before, status.replayed) if place not in status.unplayable)
        self.replayed += [self._task.earlier[place][0] for place in ran]
        self.status = status
        if status.previous_crash and self._loss:
            trace, stacks = status.previous_crash
            self._loss.trace = trace or self._loss.trace
            self._loss.violation = replace(self._loss.violation, detail=stacks)
            self._loss = None
        if status.is_last:
            self.is_done, self.error = True, self.error or status.error

    def give_up(self, error: Exception) -> None:
        self.is_done, self.error = True, self.error or error

    def lose_process(self, how: str, silent_seconds: float) -> None:
        status, self._seconds_spent = self.status, self.seconds + silent_seconds
        self.status = None
        if status and status.result:
            self._results.append(result := status.result)
            self._task = replace(self._task, earlier=self._task.earlier[status.replayed :])
            self._loss = self._finding(how)
            result.findings.append(self._loss)
        if status and status.result and status.result.transitions:
            self._failed_starts = 0
        elif (failed := self._failed_starts + 1) < _MOST_FAILED_STARTS:
            self._failed_starts = failed
        else:
            self.give_up(EngineError(f"its process was lost {failed} times before it had searched"))

    def _finding(self, how: str) -> Finding:
        # Users' known-findings files hold this cause, so it keeps the older word "worker".
        signature = Signature("no-crash", how, "a campaign's worker")
        finding = Finding(Violation(signature, _LOSSES[how]), Trace(()), first_seen_s=self.seconds)
        reasons = (entry.reason for entry in self._task.known if entry.signature == signature)
        finding.known_as = next(reasons, None)
        finding.is_ours = not finding.known_as
        return finding


def raise_if_one_failed(shards: Sequence[Shard]) -> None:
    for shard in shards:
        if error := shard.error:
            if all(str(other.error) == str(error) for other in shards):
                raise error
            kind = BadInput if isinstance(error, BadInput) else EngineError
            raise kind(f"shard {shard.number + 1} ({shard.spec}): {error}")
