"""What vLLM has counted so far, beside the ledger's own count of the same things."""

from collections import Counter
from operator import add

from conformance.observation.events import Broadcast, CacheEvent, Counted, Logged, Lookups

_Entry = tuple[int | None, object]  # a cache group, and a key


def plus(one: Lookups, other: Lookups) -> Lookups:
    return Lookups(*map(add, one, other)) if other.requests or other.tokens else one


class Accounts:
    def __init__(self) -> None:
        # Theirs.
        self.new = self.resumed = self.remote = Lookups()
        self.preemptions = self.drafts = self.accepted = 0
        self.generated = self.prompt = 0
        self.finished: Counter[str] = Counter()
        self.counts_preemptions = False
        # Ours.
        self.first_lookups = self.later_lookups = Lookups()
        self.admissions = self.preempted = 0
        self.most_drafts = self.sampled = 0
        self.surely_accepted = self.perhaps_accepted = 0
        self.knows_lookups = True  # each admission so far has made one, or surely none

    def count(self, counted: Counted) -> None:
        self.new, self.resumed = plus(self.new, counted.new), plus(self.resumed, counted.resumed)
        self.remote = plus(self.remote, counted.remote)
        self.preemptions += counted.preemptions or 0
        self.counts_preemptions = counted.preemptions is not None
        self.drafts += counted.drafts
        self.accepted += counted.accepted

    def log(self, logged: Logged) -> None:
        self.generated += logged.generated
        self.prompt += logged.prompt
        for each in logged.finished:
            self.finished[each.id] += 1


class Router:
    """What a router knows of the caches, from their events alone.

    Several blocks may have one key, so it counts. A hit that is reported is stored again and never
    removed again, so the count may be too high, and the latest event says whether the key is gone.
    """

    def __init__(self) -> None:
        self._copies: dict[str | None, Counter[_Entry]] = {None: Counter()}
        self._last_stored: set[_Entry] = set()
        self._contents: dict[tuple[object, int], object] = {}

    def follow(self, broadcast: Broadcast) -> list[tuple[str, str]]:
        """The kind and the cause of each way in which it is now wrong."""
        wrong = [each for event in broadcast.events for each in self._take(event)]
        if broadcast.cached is not None:
            if not broadcast.cached <= (+self._copies[None]).keys():
                wrong.append(("missing-event", "a key is cached, and no event says so"))
            if absent := self._last_stored - broadcast.cached:
                self._last_stored -= absent
                now = {(each.group, key) for each in broadcast.events for key in each.keys}
                if absent & now:
                    wrong.append(("wrong-event", "a key is announced that the cache does not have"))
                if absent - now:
                    wrong.append(
                        ("missing-event", "a key has left the cache, and no event says so")
                    )
        return wrong

    def _take(self, event: CacheEvent) -> list[tuple[str, str]]:
        copies = self._copies.setdefault(event.medium, Counter())
        entries = [(event.group, key) for key in event.keys]
        where = "the device" if event.medium is None else "a connector"
        if event.kind == "cleared":
            copies.clear()
            self._last_stored.clear()
        elif event.kind == "stored":
            copies.update(entries)
            self._last_stored.update(entries if event.medium is None else ())
            if self._contradicts(event):
                return [("wrong-event", f"{where}: one key stands for two different blocks")]
        else:
            is_unknown = not all(copies[entry] > 0 for entry in entries)
            copies.subtract(entries)
            self._last_stored.difference_update(entries if event.medium is None else ())
            if is_unknown:
                return [("wrong-event", f"{where}: a key is removed that was not stored")]
        return []

    def _contradicts(self, event: CacheEvent) -> bool:
        """An event that leaves blocks out does not say which tokens are whose."""
        size, tokens = event.block_size, event.tokens
        if not size or len(tokens) != size * len(event.keys):
            return False
        for place, (key, parent) in enumerate(zip(event.keys, (event.parent, *event.keys))):  # noqa: B905
            content = parent, tokens[place * size : (place + 1) * size]
            if self._contents.setdefault((key, size), content) != content:
                return True
        return False
