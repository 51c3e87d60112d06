"""The traces that reached something new, and which of them to mutate next."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from random import Random

from conformance.drive.topology import has_worker_processes
from conformance.run.novelty import Branch, Novelty
from conformance.trace.model import Trace

_MOST_ENTRIES, _MOST_OPERATIONS = 2000, 60
# What took many examples to reach is rare, so a trace is worth the examples that came before it.
# A new branch counts them this many times, and a changed line is worth more than any search's.
_BRANCH, _CHANGED_BRANCH = 2, 100_000
_NEAR = 0.8  # the share of parents that were found on the engine that now runs


@dataclass(eq=False)
class Entry:
    trace: Trace
    novelties: tuple[Novelty, ...]
    worth: float
    uses: float = 0.0

    @property
    def weight(self) -> float:
        return float(self.worth**0.5) / (1 + self.uses)


class Corpus:
    def __init__(self, changed: Mapping[str, Collection[int]]) -> None:
        """`changed` has the lines of each file that differ from a baseline's."""
        self.entries: list[Entry] = []
        self.reached: set[Novelty] = set()
        self._changed = changed
        self._near: list[Entry] = []
        self._offered = 0

    def offer(self, trace: Trace, found: Mapping[Novelty, int]) -> Entry | None:
        """Keep as much as reaches something new. `found` has the operations that each took."""
        self._offered += 1
        if not (new := {each: at for each, at in found.items() if each not in self.reached}):
            return None
        self.reached.update(new)
        ops = trace.ops[: max(new.values())][-_MOST_OPERATIONS:]
        entry = Entry(replace(trace, ops=ops), tuple(new), max(map(self._worth, new)))
        self.entries.append(entry)
        self._near.append(entry)
        if len(self.entries) > _MOST_ENTRIES:
            self.entries.remove(min(self.entries, key=lambda each: each.weight))
        return entry

    def adopt(self, entries: Iterable[Entry]) -> None:
        """From another shard."""
        for entry in entries:
            if not self.reached.issuperset(entry.novelties):
                self.reached.update(entry.novelties)
                self.entries.append(entry)

    def choose_engine(self, random: Random, costs: Mapping[bool, float]) -> Trace:
        """The trace whose engine is to run next. `costs` are by whether it is spread."""
        weights = [each.weight / costs[is_costly(each.trace)] for each in self.entries]
        chosen = random.choices(self.entries, weights)[0].trace
        self._near = [each for each in self.entries if each.trace.engine == chosen.engine]
        return chosen

    def choose_parent(self, random: Random) -> Entry:
        if self._near and random.random() < _NEAR:
            return random.choices(self._near, [each.weight for each in self._near])[0]
        return random.choice(self.entries)

    def _worth(self, novelty: Novelty) -> int:
        if not isinstance(novelty, Branch):
            return self._offered
        is_changed = novelty.target in self._changed.get(novelty.file, ())
        return _BRANCH * self._offered + _CHANGED_BRANCH * is_changed


def is_costly(trace: Trace) -> bool:
    return trace.front == "async" or has_worker_processes(trace.engine)
