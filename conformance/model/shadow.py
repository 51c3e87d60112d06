"""Shadow memory: for each block, which token prefixes the worker has computed into it.

It follows what the worker was sent, and nothing that the scheduler believes. An execution is
played once its sampled tokens are known, since the next one computes from them.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

from conformance.model.transfers.offloading import NOTHING, Content, HostMemory
from conformance.observation.events import (
    Deciding,
    Event,
    Executed,
    Moment,
    Moved,
    Preempted,
    Published,
    Sampled,
    Work,
)
from conformance.observation.profile import Group, Profile
from conformance.observation.tokens import Tokens

_REJECTED = -1  # what a draft that was not accepted leaves behind


class Publication(NamedTuple):
    name: str
    decision: int
    by: str
    then_preempted: bool = False
    copied_too_soon: bool = False  # from a block that was itself awaiting a copy


class BadRead(NamedTuple):
    name: str
    group: Group
    block: int | None
    length: int  # of the prefix that the block should have held
    on_admission: bool
    publication: Publication | None
    published_this_step: bool
    checkpoint_landed_on_it: bool
    suspect: str | None  # if it came by way of host memory


class Clash(NamedTuple):
    block: int
    names: tuple[str, str]


@dataclass
class _Row:
    """One sequence, as the worker has it."""

    prefixes: list[int]  # prefixes[n] identifies its first n tokens
    tables: list[list[int]]
    computed: int
    state_columns: list[int]

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self.prefixes.append(hash((self.prefixes[-1], token)))

    def span(self, start: int, end: int) -> list[int]:
        """The prefixes that end at each of these positions."""
        known = self.prefixes[start + 1 : end + 1]
        return known + [_REJECTED] * (end - start - len(known))

    def block(self, group: int, column: int) -> int | None:
        table = self.tables[group]
        # Block 0 is the null block, which holds nothing.
        return (table[column] or None) if 0 <= column < len(table) else None


class Shadow:
    def __init__(self, profile: Profile) -> None:
        self.bad_reads: list[BadRead] = []
        self.clashes: list[Clash] = []
        self._groups = profile.groups
        self._speculates = profile.lookahead > 0
        self._backlog: deque[Event] = deque()
        self._rows: dict[str, _Row] = {}
        self._memory: dict[int, Content] = {}
        self._host = HostMemory(self._memory, profile.offloads)
        self._publications: dict[int, Publication] = {}
        self._writers: dict[int, str] = {}
        self._under_checkpoint: set[int] = set()  # a step saved its checkpoint over its own state
        self._decision = 0

    def record(self, events: Iterable[Event]) -> None:
        self.bad_reads, self.clashes = [], []
        for event in events:
            if isinstance(event, Sampled):
                self._catch_up(event)
            elif isinstance(event, (Deciding, Published, Preempted, Executed, Moved)):
                self._backlog.append(event)

    def _catch_up(self, sampled: Sampled) -> None:
        while self._backlog:
            event = self._backlog.popleft()
            if isinstance(event, Executed):
                self._play(event, sampled)
                return
            if isinstance(event, Deciding):
                self._decision += 1
            elif isinstance(event, Moved):
                self._host.move(event)
            elif isinstance(event, Published):
                publication = Publication(event.name, self._decision, event.by)
                self._publications.update(dict.fromkeys(event.units, publication))
            elif isinstance(event, Preempted):
                for block, made in self._publications.items():
                    if made.name == event.name and made.decision == self._decision:
                        self._publications[block] = made._replace(then_preempted=True)

    def _play(self, execution: Executed, sampled: Sampled) -> None:
        for name in execution.finished:
            self._rows.pop(name, None)
        self._host.execution += 1
        self._move_until(Moment.FIRST)
        for block in execution.zeroed:
            self._memory.pop(block, None)
            self._host.note_change(block)
        self._copy(execution.copies)
        self._move_until(Moment.AFTER_ZEROING)
        self._writers = {}
        batch = [self._prepared(work, sampled.tokens.get(work.name, ())) for work in execution.work]
        # Work that no model could do is for `no-crash` to report.
        batch = [(work, row) for work, row in batch if work.length > work.drafts]
        if self._has_move_by(Moment.AFTER_STATE_COPY):
            self._copy_states_ahead(batch)
            self._move_until(Moment.AFTER_STATE_COPY)
        # A Mamba layer reads its states before it writes any. Attention writes first, so a
        # request may read what another computes in the same step.
        for index, group in enumerate(self._groups):
            if group.kind != "attention":
                for work, row in batch:
                    self._read_state(work, row, index)
        for index, group in enumerate(self._groups):
            write = self._write_attention if group.kind == "attention" else self._write_state
            for work, row in batch:
                write(work, row, index)
        for index, group in enumerate(self._groups):
            if group.kind == "attention":
                for work, row in batch:
                    self._read_attention(work, row, index)

    def _has_move_by(self, moment: Moment) -> bool:
        event = self._backlog[0] if self._backlog else None
        return isinstance(event, Moved) and event.moment <= moment

    def _move_until(self, moment: Moment) -> None:
        while self._has_move_by(moment):
            self._host.move(cast(Moved, self._backlog.popleft()))

    def _copy_states_ahead(self, batch: list[tuple[Work, _Row]]) -> None:
        """Only a transfer that comes between this copy and the model can tell it from a read."""
        for index, (kind, size, _) in enumerate(self._groups):
            for work, row in batch if kind == "moving state" else ():
                was, column = row.state_columns[index], (work.start + work.length - 1) // size
                source, target = row.block(index, was), row.block(index, column)
                if column > was and source and target:
                    self._memory[target] = self._memory.get(source, NOTHING)
                    self._host.note_change(target, source)
                    row.state_columns[index] = column

    def _copy(self, copies: tuple[tuple[int, int], ...]) -> None:
        """The worker makes them all at once: every source is read before any target is written."""
        contents = [self._memory.get(source, NOTHING) for source, _ in copies]
        targets = {target for _, target in copies}
        for (source, target), (group, cells) in zip(copies, contents, strict=True):
            self._memory[target] = (group, list(cells))
            self._host.note_change(target, source)
            if source in self._under_checkpoint:
                self._under_checkpoint.add(target)
            else:
                self._under_checkpoint.discard(target)
            if made := self._publications.get(source):
                self._publications[target] = made._replace(copied_too_soon=source in targets)

    def _prepared(self, work: Work, sampled: Tokens) -> tuple[Work, _Row]:
        if work.tokens is not None:
            columns = [
                (work.start - 1) // group.block_size if group.kind == "moving state" else 0
                for group in self._groups
            ]
            row = self._rows[work.name] = _Row([0], [[] for _ in self._groups], work.start, columns)
            row.extend(work.tokens)
        row = self._rows[work.name]
        for table, blocks in zip(row.tables, work.blocks, strict=False):
            table += blocks
        if self._speculates:
            # The scheduler may run ahead as if every draft were accepted. The worker knows better.
            work = work._replace(start=row.computed)
        row.extend(sampled)
        row.computed = work.start + work.length - work.drafts + max(len(sampled) - 1, 0)
        return work, row

    def _read_state(self, work: Work, row: _Row, group: int) -> None:
        if work.start:
            block = row.block(group, row.state_columns[group])
            if self._memory.get(block or 0) != (group, row.span(work.start - 1, work.start)):
                self._note_bad_read(work, group, block, 0, work.start)

    def _read_attention(self, work: Work, row: _Row, group: int) -> None:
        size, end = self._groups[group].block_size, row.computed
        for start in range(0, end, size):
            block, wanted = row.block(group, start // size), row.span(start, min(start + size, end))
            owner, cells = self._memory.get(block or 0, NOTHING)
            if owner != group or cells[: len(wanted)] != wanted:
                self._note_bad_read(work, group, block, start, start + len(wanted))
                return

    def _write_attention(self, work: Work, row: _Row, group: int) -> None:
        size, end = self._groups[group].block_size, work.start + work.length
        values = self._computed(work, row)
        for column in range(work.start // size, -(-end // size)):
            if block := self._claim(work, row.block(group, column)):
                if self._memory.get(block, NOTHING)[0] != group:
                    self._memory[block] = (group, [_REJECTED] * size)
                low, high = max(work.start, column * size), min(end, (column + 1) * size)
                self._host.note_change(block, source=block)
                cells = self._memory[block][1]
                offset = low - column * size
                cells[offset : offset + high - low] = values[low - work.start : high - work.start]

    def _write_state(self, work: Work, row: _Row, group: int) -> None:
        kind, size, checkpoints = self._groups[group]
        end, values = work.start + work.length, self._computed(work, row)
        certain = end - work.drafts

        def save(column: int, length: int) -> None:
            if block := self._claim(work, row.block(group, column)):
                self._memory[block] = (group, [values[length - work.start - 1]])
                self._under_checkpoint.discard(block)
                self._host.note_change(block)

        # The state after each draft goes in a column of its own, and the accepted one is used.
        first = (end - 1) // size if kind == "moving state" else 0
        for draft in range(work.drafts + 1):
            save(first + draft, certain + draft)
        row.state_columns[group] = first + row.computed - certain
        boundary = row.computed // size * size
        if kind == "moving state" and work.drafts and boundary >= certain:
            save(boundary // size - 1, boundary)
            if boundary // size - 1 == first:
                row.state_columns[group] = first
        if checkpoints and not work.drafts:
            position = (end - 1) // checkpoints.grid * checkpoints.grid
            if (
                first - 1 >= work.start // size
                and work.start % checkpoints.start_grid == 0
                and position - work.start >= checkpoints.start_grid
                and (position - work.start) % checkpoints.stride == 0
            ):
                save(first - 1, position)
                if (block := row.block(group, first)) and block == row.block(group, first - 1):
                    self._under_checkpoint.add(block)

    @staticmethod
    def _computed(work: Work, row: _Row) -> list[int]:
        accepted = row.span(work.start, row.computed)
        return accepted + [_REJECTED] * (work.length - len(accepted))

    def _claim(self, work: Work, block: int | None) -> int | None:
        if block and (writer := self._writers.setdefault(block, work.name)) != work.name:
            self.clashes.append(Clash(block, (writer, work.name)))
        return block

    def _note_bad_read(
        self, work: Work, group: int, block: int | None, first: int, length: int
    ) -> None:
        publication = self._publications.get(block or 0)
        self.bad_reads.append(
            BadRead(
                work.name,
                self._groups[group],
                block,
                length,
                on_admission=work.tokens is not None and first < work.start,
                publication=publication,
                published_this_step=bool(publication and publication.decision == self._decision),
                checkpoint_landed_on_it=block in self._under_checkpoint
                and self._groups[group].kind != "attention",
                suspect=self._host.suspects.get(block or 0),
            )
        )
