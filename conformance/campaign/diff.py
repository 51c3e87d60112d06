"""One comparison of two builds: divide it among shards, merge their differences, and save them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from conformance.campaign.cluster import Cluster
from conformance.campaign.messages import ShardTask
from conformance.campaign.shards import Shard, raise_if_one_failed
from conformance.findings.results import Difference, Outcome, now, summed
from conformance.report import traces


class Diff:
    def __init__(self, task: ShardTask, folder: Path) -> None:
        traces.prepare_folder(folder)
        self.outcome: Outcome | None = None
        self._task, self._folder, self._started = task, folder, now()
        self._shards: list[Shard] = []
        self._said: set[str] = set()

    def run(
        self,
        specs: Sequence[tuple[str, str]],
        say: Callable[[str], None],
        on_progress: Callable[[Outcome, str], None],
    ) -> Outcome:
        """If this raises, `outcome` still has all that was found, and the folder has its traces."""
        self._say, self._on_progress = say, on_progress
        for number, (spec, backend) in enumerate(specs):
            earlier, share = (
                self._task.earlier[number :: len(specs)],
                self._task.transitions / len(specs),
            )
            task = replace(self._task, backend=backend, earlier=earlier, transitions=share)
            self._shards.append(Shard(number, spec, task))
        problem: str | None = "it was interrupted"
        try:
            Cluster(self._shards, self._on_status).run()
            raise_if_one_failed(self._shards)
            problem = None
        except Exception as error:
            problem = str(error)
            raise
        finally:
            for difference in (
                outcome.result.differences if (outcome := self._merge(problem)) else ()
            ):
                traces.save_difference(difference, self._folder)
            for shard in self._shards:
                shard.crash_log.remove()
        assert outcome
        return outcome

    def _on_status(self, shard: Shard) -> None:
        assert shard.status
        outcome = self._merge(None)
        found = [f"Differs: {each.what}" for each in outcome.result.differences] if outcome else []
        for line in (*shard.status.lines, *found):
            if line not in self._said:
                self._said.add(line)
                self._say(line)
        if outcome:
            self._on_progress(outcome, shard.status.activity)

    def _merge(self, problem: str | None) -> Outcome | None:
        if not (results := [result for shard in self._shards for result in shard.results]):
            return None
        result = summed(results)
        result.seconds = max(shard.seconds for shard in self._shards)
        shortest: dict[str, Difference] = {}
        for each in sorted(result.differences, key=lambda each: len(each.trace.ops)):
            shortest.setdefault(each.what, replace(each, count=0)).count += each.count
        result.differences = list(shortest.values())
        # A shard that was lost has left a finding, and nothing else does.
        problem = problem or next((each.violation.message for each in result.findings), None)
        self.outcome = Outcome(
            result, self._task.seed, self._started, workers=len(self._shards), problem=problem
        )
        return self.outcome
