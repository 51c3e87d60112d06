"""Tell the operator and the `watch` command what this process has seen."""

import atexit
import faulthandler
import logging
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import vllm

from conformance.check.violations import Signature, Violation
from conformance.printable import one_line
from conformance.watch import spool

# Below vLLM's, so that its lines go where vLLM's do.
_LOG = logging.getLogger("vllm.conformance")
_SAVE_EVERY_SECONDS = 1.0
_MOST_SIGNATURES, _MOST_LISTED = 200, 4


class Reporter:
    def __init__(self, folder: Path) -> None:
        self.stem = folder / f"{os.getpid()}-{secrets.token_hex(4)}"
        self.status = spool.Status(
            pid=os.getpid(),
            python=sys.executable,
            vllm=vllm.__version__,
            models=[],
            device="",
            engines=0,
            transitions=0,
            reached={},
            skipped={},
            lost={},
            notes=[],
            sightings=[],
        )
        self._sightings: dict[Signature, spool.Sighting] = {}
        self._saved_at, self._saving = 0.0, threading.Lock()
        self._journal: spool.Journal | None = None
        atexit.register(self.save)

    @property
    def journal(self) -> spool.Journal:
        self._journal = self._journal or spool.Journal(self.stem)
        return self._journal

    def leave_stack_on_a_crash(self) -> None:
        """Unless the program has asked for that itself."""
        if not faulthandler.is_enabled():
            with suppress(OSError):
                faulthandler.enable(self.stem.with_suffix(spool.STACK).open("wb"), False)

    def count(self, situation: str) -> None:
        self.status["reached"][situation] = self.status["reached"].get(situation, 0) + 1

    def begin_engine(self, model: str, device: str) -> int:
        status = self.status
        status["engines"] += 1
        status["device"] = device
        status["models"] = [*dict.fromkeys([*status["models"], model])][:_MOST_LISTED]
        return status["engines"]

    def skip(self, reasons: Mapping[str, str]) -> None:
        self.status["skipped"] |= reasons
        self.save()

    def note(self, note: str) -> None:
        if note not in self.status["notes"]:
            self.status["notes"].append(note)
            self.save()

    def lose(self, probe: str, why: str) -> None:
        if self._note_loss(probe, why):
            self.save()

    def _note_loss(self, probe: str, why: str) -> bool:
        if is_new := probe not in self.status["lost"]:
            self.status["lost"][probe] = (
                f"{why}, in {test}" if (test := spool.current_test()) else why
            )
            _LOG.warning("vllm-conformance has lost %s: %s", probe, one_line(why))
        return is_new

    def report(
        self, violations: Iterable[Violation], part: str, engine: int = 0, step: int = 0
    ) -> None:
        for violation in violations:
            if earlier := self._sightings.get(violation.signature):
                earlier["count"] += 1
            elif len(self._sightings) < _MOST_SIGNATURES:
                self._report_first(violation, spool.sighting_of(violation, part, engine, step))

    def _report_first(self, violation: Violation, sighting: spool.Sighting) -> None:
        self._sightings[violation.signature] = sighting
        self.status["sightings"].append(sighting)
        level = logging.ERROR if violation.severity == "error" else logging.WARNING
        line = "{}: {}; {}".format(*violation.signature)
        _LOG.log(level, "vllm-conformance: %s", one_line(f"{line}. {violation.message}"))
        self.save()

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.save()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if self.status["pid"] == os.getpid():
            try:
                with self._saving:
                    spool.write_status(self.stem, self.status)
            except OSError as error:
                self._note_loss("its folder", f"it cannot be written: {error.strerror}")


@cache
def _of_process(pid: int) -> Reporter:
    try:
        return Reporter(spool.find_or_create())
    except OSError as error:
        # The log and the checks need no folder.
        reporter = Reporter(Path(os.devnull))
        reporter.lose("its folder", f"it cannot be made: {error.strerror}")
        return reporter


def reporter() -> Reporter:
    """A forked process has its own."""
    return _of_process(os.getpid())
