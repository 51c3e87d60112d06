"""Shadow memory: play each execution on the models of the caches, and note what is read amiss.

It follows what the worker was sent, and nothing that the scheduler believes. An execution is
played once its sampled tokens are known, since the next one computes from them.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import NamedTuple, cast

from conformance.check.block_contents import NOTHING, Clash, Content, Memory, Sequence, keyed
from conformance.check.caches import caches_of
from conformance.check.caches.base import Cache, Misses, Task
from conformance.check.caches.mamba import FixedState
from conformance.check.prefix_cache.entries import CacheEntries
from conformance.check.prefix_cache.eviction import LostHit, Residents, is_followed
from conformance.check.transfers.any_connector import AnyConnector, Load
from conformance.check.transfers.base import Transfers
from conformance.observation.events import (
    Cleared,
    Deciding,
    Evicted,
    Executed,
    Moment,
    Moved,
    Preempted,
    Published,
    Work,
)
from conformance.observation.facts import Inset, RequestFacts
from conformance.observation.profile import Profile
from conformance.observation.tokens import Tokens

Awaiting = Deciding | Published | Cleared | Preempted | Executed | Moved | Load | Evicted


class Publication(NamedTuple):
    """How a block's content came to be in the prefix cache."""

    name: str
    by: str
    decision: int
    later_in_decision: list[Awaiting]  # what else the scheduler did to that request
    resets: int = 0  # of the prefix cache, before it
    # If it has been copied since: the block that it last came from, and that step's copies.
    source: int = 0
    copies: tuple[tuple[int, int], ...] = ()


class BadRead(NamedTuple):
    name: str
    cache: Cache
    block: int
    length: int  # of the prefix that the block should have held
    on_admission: bool
    decision: int
    found: Content
    publication: Publication | None
    suspect: str | None  # if it came by a transfer
    other_key: str | None = None  # if what it found is of the same tokens: what differs
    outlived_reset: bool = False  # what it found is right, and should have been forgotten


class Shadow:
    def __init__(self, profile: Profile, transfers: Transfers) -> None:
        self._caches = caches_of(profile)
        self._speculates = profile.lookahead > 0
        self._memory, self._transfers = Memory(), transfers
        transfers.attach(self._memory)
        self.residents = Residents(profile, self._memory) if is_followed(profile) else None
        self.entries = CacheEntries(self._caches, self._memory)
        self.lost_hits: list[LostHit] = []  # of the execution that was last played
        self.unzeroed: list[tuple[str, int]] = []  # likewise: a request, and its block
        self._states = {each.index for each in self._caches if isinstance(each, FixedState)}
        must_zero = profile.zeroes_blocks and self._states
        self._to_zero = [each for each in self._caches if each.grows and must_zero]
        self._backlog: deque[Awaiting] = deque()
        self.note = self._backlog.append
        # Each request's, where its client gave any.
        self._keys: dict[str, tuple[int, tuple[Inset, ...]]] = {}
        self._sequences: dict[str, Sequence] = {}
        self._publications: dict[int, Publication] = {}
        self._published_in_decision: list[Publication] = []
        self._decision = self._resets = 0
        # What a connector keeps may rightly come back after a reset.
        self._follows_resets = not profile.connector
        self._before_reset: dict[int, Content] = {}  # by identity

    def admit(self, name: str, facts: RequestFacts) -> None:
        if facts.cache_key or facts.insets:
            self._keys[name] = facts.cache_key, facts.insets
        if self.residents and facts.has_own_cache_rules:
            self.residents.ignored.add(name)

    def forget(self, name: str) -> None:
        self._keys.pop(name, None)
        if self.residents:
            self.residents.ignored.discard(name)

    def play(self, sampled: Mapping[str, Tokens]) -> tuple[list[BadRead], list[Clash]]:
        """Up to and including the oldest execution that was noted, which sampled these."""
        residents, self.lost_hits, self.unzeroed = self.residents, [], []
        while self._backlog:
            event = self._backlog.popleft()
            if type(event) is Executed:
                return self._execute(event, sampled), self._memory.clashes
            if type(event) is Deciding:
                self._decision += 1
                self._published_in_decision = []
            elif type(event) is Moved:
                self._move(event)
            elif isinstance(event, Load):
                self._note_loaded(event.contents)
                cast(AnyConnector, self._transfers).land(event)
            elif type(event) is Evicted:
                if event.are_reused:
                    self.entries.reuse(event.units)
                if residents:
                    residents.note_eviction(event)
            elif type(event) is Published:
                self.entries.publish(event)
                if residents:
                    residents.publish(event)
                publication = Publication(event.name, event.by, self._decision, [], self._resets)
                self._publications.update(dict.fromkeys(event.units, publication))
                self._published_in_decision.append(publication)
            elif type(event) is Cleared:
                self._clear()
            elif type(event) is Preempted:
                for publication in self._published_in_decision:
                    if publication.name == event.name:
                        publication.later_in_decision.append(event)
        return [], []

    def _clear(self) -> None:
        self.entries.clear()
        if self.residents:
            self.residents.clear()
        if self._follows_resets:
            self._resets += 1
            self._before_reset = {id(each): each for each in self._memory.contents() if each.spans}

    def _execute(self, execution: Executed, sampled: Mapping[str, Tokens]) -> list[BadRead]:
        memory = self._memory
        for name in execution.finished:
            self._drop(name)
        memory.begin_step()
        self._transfers.begin_execution()
        self._move_until(Moment.FIRST)
        for block in execution.zeroed:
            memory.put(block, NOTHING)
        if execution.copies:
            self._copy(execution.copies)
        self._move_until(Moment.AFTER_ZEROING)
        self._transfers.load_at_once()
        tasks = [self._task(work, sampled.get(work.name, ())) for work in execution.work]
        # Work that no model could do is for `no-crash` to report.
        tasks = [task for task in tasks if task.end - task.start > task.drafts]
        if self._has_move_by(Moment.AFTER_STATE_COPY):
            for cache in self._caches:
                cache.prepare(memory, tasks)
            self._move_until(Moment.AFTER_STATE_COPY)
        bad: list[BadRead] = []
        if tasks:
            if residents := self.residents:
                self.lost_hits += residents.lost_hits(tasks)
            for cache in self._caches:
                if misses := cache.read_first(memory, tasks):
                    bad += self._bad_reads(cache, misses)
            if self._to_zero:
                self.unzeroed += self._left_with_a_state(tasks)
            for cache in self._caches:
                cache.write(memory, tasks)
            for name, group, offset, block in execution.checkpoints:
                for task in (each for each in tasks if each.sequence.name == name):
                    self._caches[group].save_checkpoint(memory, task, offset, block)
            if residents:
                residents.note_writes(tasks)
            for cache in self._caches:
                if misses := cache.read_last(memory, tasks):
                    bad += self._bad_reads(cache, misses)
        if void := self._transfers.void_blocks():
            bad = [read for read in bad if read.block not in void]
        return self._hits_from_before_reset(tasks) if self._resets and not bad else bad

    def _left_with_a_state(self, tasks: list[Task]) -> Iterator[tuple[str, int]]:
        """The attention blocks that a step fills only in part, and that hold a state's bytes."""
        for cache, task in product(self._to_zero, tasks):
            column, filled = divmod(task.end, cache.block_size)
            block = task.sequence.tables[cache.index].block(column)
            if filled and block and self._memory.content(block).group in self._states:
                yield task.sequence.name, block

    def _hits_from_before_reset(self, tasks: list[Task]) -> list[BadRead]:
        """Asked once the step has written, since a hit may be on what the same step computes."""
        for task, cache in product((t for t in tasks if t.is_admission), self._caches):
            for need in cache.hit_needs(task.start):
                block = task.sequence.tables[cache.index].block(need.column)
                made, found = self._publications.get(block), self._memory.content(block)
                if made and made.resets < self._resets and id(found) in self._before_reset:
                    return [self._bad_reads(cache, [(task, need)])[0]._replace(outlived_reset=True)]
        return []

    def _has_move_by(self, moment: Moment) -> bool:
        event = self._backlog[0] if self._backlog else None
        return type(event) is Moved and event.moment <= moment

    def _move_until(self, moment: Moment) -> None:
        while self._backlog and self._has_move_by(moment):
            self._move(cast(Moved, self._backlog.popleft()))

    def _move(self, moved: Moved) -> None:
        self._transfers.move(moved)
        if not moved.stores:
            self._note_loaded(block for block, _ in moved.pairs)

    def _note_loaded(self, blocks: Iterable[int]) -> None:
        """What is wrong with them from now on is not down to a chunk that was taken back."""
        for block in blocks:
            if (made := self._publications.get(block)) and made.later_in_decision:
                del self._publications[block]

    def _copy(self, copies: tuple[tuple[int, int], ...]) -> None:
        """The worker makes them all at once: every source is read before any target is written."""
        contents = [self._memory.content(source) for source, _ in copies]
        for (source, target), content in zip(copies, contents, strict=True):
            self._memory.put(target, content, source)
            if made := self._publications.get(source):
                self._publications[target] = made._replace(source=source, copies=copies)

    def own_tokens(self, name: str, tokens: Tokens) -> list[int]:
        key, insets = self._keys.get(name, (0, ()))
        return keyed(tokens, key, insets)

    def _drop(self, name: str) -> None:
        if sequence := self._sequences.pop(name, None):
            self._memory.forget(sequence)
            if self.residents:
                self.residents.forget(name)

    def _task(self, work: Work, sampled: Tokens) -> Task:
        name, start, length, blocks, tokens, drafts, _ = work
        if tokens is not None:
            self._drop(name)
            own = self.own_tokens(name, tokens)
            self._sequences[name] = Sequence(name, own, start, len(self._caches))
            for cache in self._caches:
                cache.admit(self._sequences[name])
        sequence = self._sequences[name]
        if blocks:
            for table, new in zip(sequence.tables, blocks, strict=False):
                table.blocks += new
        if self._speculates:
            # The scheduler may run ahead as if every draft were accepted. The worker knows better.
            start = sequence.computed
        sequence.tokens += sampled
        sequence.computed = start + length - drafts + (len(sampled) - 1 if sampled else 0)
        return Task(sequence, start, start + length, drafts, len(tokens or ()))

    def _bad_reads(self, cache: Cache, misses: Misses) -> list[BadRead]:
        bad = []
        for task, need in misses:
            block = task.sequence.tables[cache.index].block(need.column)
            found = self._memory.content(block)
            # A shorter prefix is what was left in the block before, and was not hit by its key.
            as_long = [span for span in found.spans if span.end >= need.end]
            bad.append(
                BadRead(
                    task.sequence.name,
                    cache,
                    block,
                    need.end,
                    task.is_admission and need.start < task.start,
                    self._decision,
                    found,
                    self._publications.get(block),
                    self._transfers.suspect(block),
                    next(filter(None, map(task.sequence.other_key_of, as_long)), None),
                )
            )
        return bad
