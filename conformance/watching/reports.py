"""Gather what the watched processes have reported so far."""

import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from conformance.check.invariants import no_crash
from conformance.check.violations import Signature, Violation
from conformance.findings.results import Finding, Result
from conformance.observation.calls import STEP
from conformance.observation.events import Failed
from conformance.trace.model import Trace
from conformance.watch import FRONT_END, SCHEDULER, WORKER, spool
from conformance.watching.command import is_alive
from conformance.watching.recorded import History, model_name, time_of

_MOST_NAMED, _LOCK = 3, "lock"
_FRAME = re.compile(r'File "[^"]*/vllm/[^"]*", line \d+ in (\w+)')


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Remove this spool in the end, and now any beside it whose `watch` was killed."""
    for lock in folder.parent.glob(f"{spool.PREFIX}*/{_LOCK}"):
        with suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent)
    try:
        with FileLock(folder / _LOCK):
            yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Case(NamedTuple):
    """A finding that awaits its replay."""

    finding: Finding
    traces: list[Trace]  # ever longer
    timeline: str
    part: str  # in which it was seen
    python: Path  # that ran vLLM


class Reports:
    def __init__(self, folder: Path) -> None:
        self._folder, self._began = folder, time.time()
        self._statuses: dict[Path, spool.Status] = {}
        self._findings: dict[Signature, Finding] = {}
        self._ended: set[Path] = set()
        self.waiting: list[Case] = []

    @property
    def engines(self) -> int:
        return sum(status["engines"] for status in self._statuses.values())

    @property
    def is_any_alive(self) -> bool:
        return len(self._ended) < len(self._statuses)

    def read(self, stopped_at: float | None) -> None:
        """`stopped_at` is when the command was told to stop, which may end its processes anyhow."""
        running = {s: each for s, each in self._statuses.items() if s not in self._ended}
        ended = {stem for stem, status in running.items() if not is_alive(status["pid"])}
        self._statuses |= dict(spool.statuses_in(self._folder, but_for=self._ended))
        for stem, status in self._statuses.items():
            if stem in ended:
                status["sightings"] += _fatal_signal(stem, status)
            for sighting in status["sightings"] if stem not in self._ended else ():
                signature = Signature(*sighting["signature"])
                is_aftermath = stopped_at and sighting["time"] > stopped_at
                if signature not in self._findings and not (
                    is_aftermath and signature.ends_the_run
                ):
                    self._note(stem, status, sighting)
        self._ended |= ended
        # Their statuses stay, for the counters on /metrics.
        for stem in ended if self.is_any_alive else ():
            for suffix in (spool.OLDER_JOURNAL, spool.JOURNAL, spool.STACK):
                stem.with_suffix(suffix).unlink(missing_ok=True)

    def _note(self, stem: Path, status: spool.Status, sighting: spool.Sighting) -> None:
        signature, requests = Signature(*sighting["signature"]), tuple(sighting["requests"])
        given = sighting["message"], requests, sighting["severity"], sighting["detail"]
        traces, timeline = self._recorded(stem, sighting)
        finding = Finding(Violation(signature, *given), traces[-1] if traces else Trace(()))
        finding.is_unjudged, finding.first_seen_s = True, max(0, sighting["time"] - self._began)
        finding.test = sighting["test"]
        finding.seen = f"At {time_of(sighting['time'])}, in {sighting['part']}: {given[0]}"
        self._findings[signature] = finding
        self.waiting.append(
            Case(finding, traces, timeline, sighting["part"], Path(status["python"]))
        )

    def note_earlier(self, error: Finding, case: Case) -> None:
        """A crash or sampling may have hidden from the probes what a replay shows first."""
        if error.signature not in self._findings and not case.finding.known_as:
            error.is_unjudged, error.test = True, case.finding.test
            error.first_seen_s = case.finding.first_seen_s
            error.seen = f"In the replay of what led to this: {case.finding.violation.message}"
            self._findings[error.signature] = error
            self.waiting.append(case._replace(finding=error, traces=[error.trace]))

    def _recorded(self, own: Path, sighting: spool.Sighting) -> tuple[list[Trace], str]:
        """From its own scheduler's journal, or else that of the one which had its requests."""
        histories = []
        for stem in [own] if sighting["engine"] else self._statuses.keys() - self._ended:
            entries = spool.read_journal(stem)
            for engine in {each["engine"] for each in entries}:
                its = [each for each in entries if each["engine"] == engine]
                its = [e for e in its if e["time"] <= sighting["time"] or e["what"] == "engine"]
                if sighting["engine"] in (0, engine) and any(e["what"] == "engine" for e in its):
                    history = History(its, sighting["requests"], sighting["part"] == FRONT_END)
                    histories.append((any(map(history.is_about_them, its)), its[-1], history))
        if not histories:
            return [], ""
        _, last, history = max(histories, key=lambda each: (each[0], each[1]["time"]))
        return list(history.traces(max(last["step"], sighting["step"]))), history.timeline()

    def result(self, backend: str) -> Result:
        statuses = self._statuses.values()

        def distinct(values: list[str]) -> str:
            names = list(dict.fromkeys(filter(None, values)))
            others = " and others" * (len(names) > _MOST_NAMED)
            return ", ".join(names[:_MOST_NAMED]) + others or "unknown"

        result = Result(
            distinct([status["vllm"] for status in statuses]),
            backend or distinct([status["device"] for status in statuses]),
            distinct([model_name(each) for status in statuses for each in status["models"]]),
            list(self._findings.values()),
            sum(status["transitions"] for status in statuses),
            time.time() - self._began,
            dict(sum((Counter(status["reached"]) for status in statuses), Counter[str]())),
        )
        counts: Counter[Signature] = Counter()
        for status in statuses:
            result.skipped |= status["skipped"]
            result.unproven |= status["lost"]
            result.notes += [note for note in status["notes"] if note not in result.notes]
            for sighting in status["sightings"]:
                counts[Signature(*sighting["signature"])] += sighting["count"]
        for signature, finding in self._findings.items():
            finding.count = counts[signature] or 1
        return result


def _fatal_signal(stem: Path, status: spool.Status) -> list[spool.Sighting]:
    """Python has left a stack if the process ended of itself, and none if it was killed."""
    path = stem.with_suffix(spool.STACK)
    if not (path.exists() and (stack := path.read_text())):
        return []
    how = stack.partition("\n")[0].removeprefix("Fatal Python error: ")
    where = next(iter(_FRAME.findall(stack)), "unknown")
    violation = no_crash.in_transition(STEP, Failed("exit", how, where, "", stack), "", ())
    sighting = spool.sighting_of(violation, SCHEDULER if status["engines"] else WORKER)
    return [sighting | {"test": None}]
