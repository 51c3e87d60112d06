"""One run of a campaign: divide the search among shards, merge their results, and save them."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from conformance.campaign import corpus_folder
from conformance.campaign.cluster import Cluster
from conformance.campaign.folder import Folder
from conformance.campaign.merge import merged
from conformance.campaign.messages import ShardTask
from conformance.campaign.shards import Shard, raise_if_one_failed
from conformance.findings.results import Outcome, Result, now
from conformance.report import formats
from conformance.report.wording import replay_flags
from conformance.trace.model import PRESETS, Trace
from conformance.triage.known import quiet_entries

_SAVE_SECONDS = 20.0
_UNFINISHED = "it was still running, or was killed"


class Campaign:
    def __init__(
        self,
        task: ShardTask,
        folder: Path,
        strict: bool,
        extra_settings: Collection[str] = (),
        is_repeatable: bool = False,
    ) -> None:
        """A repeatable run does not replay the folder's corpus."""
        self.outcome: Outcome | None = None
        self._task, self._strict = task, strict
        self._folder = Folder(folder)
        self._started = now()
        self._shards: list[Shard] = []
        self._releases: set[str | None] = set()
        self._said: set[str] = set()
        self._saved: object = None
        self._save_due = 0.0
        nothing = Result(task.vllm.version if task.vllm else "unknown", task.backend, "no model")
        self._unfinished = Outcome(nothing, task.seed, self._started, problem=_UNFINISHED)
        self._folder.begin(self._unfinished)
        self._earlier: list[tuple[Path, Trace]] = []
        for path, trace in self._folder.open(extra_settings):
            # A model that this run did not ask for could take hours to download and load.
            if trace.model not in (None, *PRESETS, *task.models):
                self.notes.append(f"a trace is not replayed: {path}: its model is not this run's")
            elif trace.ops or trace.engine:
                self._earlier.append((path, trace))
        stored = [] if is_repeatable else corpus_folder.read(folder, extra_settings)
        # Sorted so that traces with the same settings go to one shard, and share an engine.
        self._stored = sorted(stored, key=lambda trace: repr((trace.engine, trace.model)))

    @property
    def notes(self) -> list[str]:
        return self._folder.notes

    def run(
        self,
        specs: Sequence[tuple[str, str]],
        say: Callable[[str], None],
        on_progress: Callable[[Outcome, str], None],
    ) -> Outcome:
        """`specs` has execnet's spec and the backend of each shard.

        If this raises, `outcome` still has all that was found, and the folder has it too.
        """
        self._say, self._on_progress = say, on_progress
        share = -(-len(self._stored) // len(specs))
        for number, (spec, backend) in enumerate(specs):
            earlier = tuple(self._earlier[number :: len(specs)])
            task = replace(
                self._task,
                backend=backend,
                earlier=earlier,
                transitions=self._task.transitions / len(specs),
                corpus=tuple(self._stored[number * share : (number + 1) * share]),
                fixtures=self._task.fixtures[number :: len(specs)],
            )
            self._shards.append(Shard(number, spec, task))
        self._cluster = Cluster(self._shards, self._on_status)
        problem: str | None = "it was interrupted"
        try:
            self._cluster.run()
            raise_if_one_failed(self._shards)
            problem = None
        except Exception as error:
            problem = str(error)
            raise
        finally:
            if outcome := self._merge(problem):
                if outcome.result.ours and not (problem or outcome.fails):
                    outcome.problem = outcome.result.ours[0].violation.message
                self._save(outcome, is_last=True)
            elif problem:
                self._folder.begin(replace(self._unfinished, problem=problem))
            # A killed process cannot remove its own crash log.
            for shard in self._shards:
                shard.crash_log.remove()
        assert outcome
        return outcome

    def _on_status(self, shard: Shard) -> None:
        assert shard.status
        if shard.status.result:
            self._releases.add(shard.status.release)
        for line in shard.status.lines:
            # Several shards may send the same line.
            if line not in self._said:
                self._said.add(line)
                self._say(line)
        if shard.status.error and not all(each.is_done for each in self._shards):
            first_line = str(shard.status.error).partition("\n")[0]
            self._say(f"Shard {shard.number + 1} has stopped: {first_line}")
        if outcome := self._merge(_UNFINISHED):
            state = [(f.signature, f.trace, f.confirmation) for f in outcome.new]
            if state != self._saved or time.monotonic() >= self._save_due:
                self._save(outcome, is_last=False)
                self._saved, self._save_due = state, time.monotonic() + _SAVE_SECONDS
            self._on_progress(outcome, shard.status.activity)
            introduced = (f for f in outcome.new if f.status and f.fails(self._strict))
            if self._task.ends_at_first_failure and any(introduced):
                self._cluster.ask_to_stop()

    def _merge(self, problem: str | None) -> Outcome | None:
        if not (results := [result for shard in self._shards for result in shard.results]):
            return None
        result, task = merged(results), self._task
        result.seconds = max(shard.seconds for shard in self._shards)
        result.triage_seconds /= len(self._shards)
        result.notes += self.notes
        release = next(iter(self._releases)) if len(self._releases) == 1 else None
        version = task.assumed_version or results[0].vllm
        self.outcome = Outcome(
            result,
            task.seed,
            self._started,
            replay_flags(
                release,
                results[0].backend,
                task.plugins,
                self._strict,
                task.hang_seconds,
                task.assumed_version,
                task.renames,
                task.baseline and task.baseline.as_flag,
            ),
            self._strict,
            len(self._shards),
            problem,
            [] if problem else quiet_entries(version, task.known, result),
        )
        return self.outcome

    def _save(self, outcome: Outcome, is_last: bool) -> None:
        folder = self._folder
        try:
            folder.keep(outcome, {path for shard in self._shards for path in shard.replayed})
            if is_last or self._saved is None or outcome.new:
                formats.write_all(outcome, folder.path)
        except OSError as error:
            note = f"not everything could be saved in {folder.path}: {error.strerror}"
            outcome.result.notes.append(note)
            if not is_last:
                self._say(f"warning: {note}")
