"""A campaign's folder: a trace for each finding, an index of them, and the latest run's result.

Files are replaced atomically under a lock, traces before the index that names them. So the folder
stays readable after a kill, and several campaigns can share it. A trace that is missing from the
index is added to it, so a plain folder of traces can serve as a campaign's folder.
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from conformance.campaign import index_format, merge
from conformance.check.violations import Signature, Violation
from conformance.errors import BadInput
from conformance.findings.results import Finding, Outcome, Result
from conformance.report import atomic_files, formats, traces
from conformance.trace.model import Expect, Trace
from conformance.trace.read import read_trace
from conformance.triage.known import read_known

FORMAT = 1
_INDEX = "campaign.json"
# The index is renamed to this when a later run starts and cannot write its own.
_SUPERSEDED = "campaign.superseded.json"


class _Entry(NamedTuple):
    file: str
    ops: int
    since: str
    was_known: bool

    @property
    def length(self) -> float:
        return merge.length(self.ops)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: list[str] = []
        self._earlier: dict[Signature, tuple[_Entry, Trace]] = {}
        self._saver = traces.Saver(path)

    def open(self, extra_settings: Collection[str] = ()) -> list[tuple[Path, Trace]]:
        """Prepare the folder for a run, and return the shortest trace of each earlier finding."""
        traces.prepare_folder(self.path)
        with self._lock():
            index, _ = self._read()
            atomic_files.remove_partial(self.path)
        indexed = {entry.file for entry in index.values()}
        for path in sorted(p for p in self.path.iterdir() if p.suffix.lower() == ".toml"):
            try:
                signature, trace = _read_finding(path, extra_settings)
            except BadInput as error:
                if not _is_known_file(path):
                    self.notes.append(f"a trace is not replayed: {error}")
                continue
            entry = _Entry(path.name, len(trace.ops), _date_of(path), False)
            entry = index.get(signature, entry)._replace(file=path.name, ops=entry.ops)
            other = self._earlier.get(signature)
            if other is None or (path.name not in indexed, entry.length) < (
                other[0].file not in indexed,
                other[0].length,
            ):
                self._earlier[signature] = (entry, trace)
        return [(self.path / entry.file, trace) for entry, trace in self._earlier.values()]

    def begin(self, unfinished: Outcome) -> None:
        """Remove the last run's verdict, lest it be read as this run's. Works on a full disk."""
        # An index that we cannot read stops the run, and is left as it is.
        self._read()
        with suppress(OSError):
            formats.remove_all(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.keep(unfinished)
            formats.write_all(unfinished, self.path)
        except OSError:
            with suppress(OSError):
                (self.path / _INDEX).replace(self.path / _SUPERSEDED)

    def keep(self, outcome: Outcome, replayed: Collection[Path] = ()) -> None:
        """Save the run so far, and fill in its `since` and `gone`. May raise OSError."""
        findings = outcome.result.findings
        for finding in findings:
            earlier = self._earlier.get(finding.signature)
            # A new finding that only shares an earlier known bug's signature was not seen before.
            if earlier and not (earlier[0].was_known and finding.is_new and finding.evidence):
                finding.since = earlier[0].since
        if not outcome.problem:
            shown = {f.signature for f in findings if not (f.known_as and f.evidence)}
            outcome.gone = self._gone(shown, replayed)
        with self._lock():
            index, _ = self._read()
            for signature, (entry, _) in self._earlier.items():
                index.setdefault(signature, entry)
            self._saver.save(findings)
            for finding in findings:
                index[finding.signature] = self._entry(finding, outcome, index, replayed)
            entries = [index_format.Entry(*s, **entry._asdict()) for s, entry in index.items()]
            atomic_files.write(self.path / _INDEX, index_format.dumps(FORMAT, entries, outcome))
            (self.path / _SUPERSEDED).unlink(missing_ok=True)
            self._saver.remove_longer(but_for={self.path / entry.file for entry in index.values()})

    def latest(self) -> Outcome:
        if not self.path.is_dir():
            raise BadInput(f"{self.path}: no such folder")
        if (outcome := self._read()[1]) is None:
            raise BadInput(f"{self.path} has no {_INDEX} yet; `fuzz --out` writes it")
        if not (self.path / _INDEX).exists():
            result = Result(outcome.result.vllm, outcome.result.backend, outcome.result.model)
            return replace(outcome, result=result, problem="the latest run could save nothing here")
        return outcome

    def _entry(
        self,
        finding: Finding,
        outcome: Outcome,
        index: dict[Signature, _Entry],
        replayed: Collection[Path],
    ) -> _Entry:
        assert finding.path
        ops, known = (
            len(finding.trace.ops),
            bool(finding.known_as or finding.is_ours or finding.is_unjudged),
        )
        ours = _Entry(finding.path.name, ops, outcome.started[:10], known)
        if (other := index.get(finding.signature)) is None:
            return ours
        if finding.is_unjudged:
            return other if (self.path / other.file).exists() else ours
        # An earlier, shorter trace that this run replayed no longer shows the finding.
        path = self.path / other.file
        keeps_other = other.length < ours.length and path not in replayed and path.exists()
        if other.was_known and finding.is_new and finding.evidence:
            return ours
        return (other if keeps_other else ours)._replace(since=other.since, was_known=known)

    def _gone(self, shown: Collection[Signature], replayed: Collection[Path]) -> list[Finding]:
        return [
            Finding(
                Violation(signature, trace.title or signature.cause),
                trace,
                path=self.path / entry.file,
                since=entry.since,
            )
            for signature, (entry, trace) in self._earlier.items()
            if signature not in shown and not entry.was_known and self.path / entry.file in replayed
        ]

    def _read(self) -> tuple[dict[Signature, _Entry], Outcome | None]:
        path = self.path / _INDEX
        if not os.path.exists(path):
            path = self.path / _SUPERSEDED
        try:
            document = json.loads(path.read_bytes())
            if document["format"] > FORMAT:
                raise BadInput(
                    f"{path}: format {document['format']} is newer than this release reads "
                    f"({FORMAT}); upgrade vllm-conformance"
                )
            entries, outcome = index_format.read(document, self.path)
            index = {e.signature: _Entry(e.file, e.ops, e.since, e.was_known) for e in entries}
            return index, outcome
        except (FileNotFoundError, NotADirectoryError):
            return {}, None
        except OSError as error:
            raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
        except index_format.DAMAGE as error:
            raise BadInput(
                f"{path} is not a campaign's index ({type(error).__name__}: {error}). "
                "Move it away, and the next run makes a new one from the traces"
            ) from None

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with ExitStack() as held:
            try:
                # Any user who may write to the folder may take it.
                held.enter_context(FileLock(path := self.path / ".lock", mode=0o666))
            except PermissionError:
                raise BadInput(
                    f"{path} belongs to another user. Remove it once no campaign is running there"
                ) from None
            yield


def _read_finding(path: Path, extra_settings: Collection[str]) -> tuple[Signature, Trace]:
    match (trace := read_trace(path, extra_settings)).expect:
        case Expect(str(invariant), str(kind), str(cause)):
            return Signature(invariant, kind, cause), trace
    raise BadInput(f"{path}: its [expect] lacks an invariant, a kind or a cause")


def _is_known_file(path: Path) -> bool:
    with suppress(BadInput):
        read_known(path)
        return True
    return False


def _date_of(path: Path) -> str:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).date().isoformat()
