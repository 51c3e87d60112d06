"""The stateful machine over add, abort, step and finish.

Hypothesis switches a random share of the rules off in each example. So most rules are compound:
each reaches its situation alone, and the mix varies what surrounds it. No rule knows of any bug.

A rule's moves are made beside the engine, where `Run` checks the invariants after every transition
and ignores operations once one has failed.
"""

from collections.abc import Iterable
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, initialize, multiple, rule

from conformance.search import moves
from conformance.search.client import Client
from conformance.search.common_traits import Theme
from conformance.search.examples import Mover
from conformance.search.moves import Victim
from conformance.search.shapes import Manner, Shape
from conformance.search.strategies import (
    among,
    few_steps,
    first_wakes,
    manners,
    once_in,
    pauses,
    picks,
    plain_shapes,
    replacements,
    shapes,
    themes,
)
from conformance.trace.ops import STEP, Finish, LoadAdapter, Pause, RemoveAdapter, Step


class Lifecycle(RuleBasedStateMachine):
    # The IDs of requests that a rule has left running. Any may have ended since.
    requests: Bundle[str] = Bundle("added_request")

    def __init__(self, run: Mover) -> None:
        super().__init__()
        self._run, self._theme = run, Theme()

    @initialize(theme=themes)
    def choose_theme(self, theme: Theme) -> None:
        self._theme = theme

    def _named(self, shape: Shape) -> Shape:
        return self._theme.applied_to(shape)._replace(id=self._run.new_id())

    def _all_named(self, shapes: Iterable[Shape]) -> list[Shape]:
        return list(map(self._named, shapes))

    @rule(target=requests, shape=shapes, steps=few_steps)
    def add(self, shape: Shape, steps: int) -> str:
        self._run.move(Client.add, shape := self._named(shape))
        self._run.move(Client.step, steps)
        return shape.id

    # To drop a rule, Hypothesis first turns it into the one with the fewest arguments. That must be
    # this one, which needs no request.
    @rule(times=st.integers(1, 4))
    def step(self, times: int) -> None:
        self._run.move(Client.do, Step(times))

    @rule(request=consumes(requests), manner=manners, steps=few_steps)
    def abort(self, request: str, manner: Manner, steps: int) -> None:
        self._run.move(Client.abort, request, manner)
        self._run.move(Client.step, steps)

    @rule(request=consumes(requests), steps=few_steps)
    def finish(self, request: str, steps: int) -> None:
        self._run.move(Client.do, Finish(request))
        self._run.move(Client.step, steps)

    @rule(shape=shapes, step_after=st.booleans())
    def serve(self, shape: Shape, step_after: bool) -> None:
        self._run.move(moves.serve, self._named(shape))
        if step_after:
            self._run.move(Client.do, STEP)

    @rule(
        shape=shapes,
        max_tokens=st.integers(1, 3),
        manner=manners,
        adds_again=once_in(4),
        steps=st.integers(0, 2),
    )
    def give_up_late(
        self, shape: Shape, max_tokens: int, manner: Manner, adds_again: bool, steps: int
    ) -> None:
        """Abort as a request ends. With streams, the front end may not yet know that it has."""
        self._run.move(moves.give_up_late, self._named(shape), max_tokens, manner, adds_again)
        self._run.move(Client.step, steps)

    @rule(
        target=requests,
        rivals=st.lists(shapes, min_size=2, max_size=3),
        first_is_urgent=once_in(5),
        stagger=among(1, 1, 1, 2),
        # Mostly the one that won, so that the loser comes back to what is left of its blocks.
        victim=among("nobody", "running", "running", "running", "preempted"),
        which=picks,
        manner=manners,
        steps=st.integers(1, 5),
    )
    def overcommit(
        self,
        rivals: list[Shape],
        first_is_urgent: bool,
        stagger: int,
        victim: Victim,
        which: int,
        manner: Manner,
        steps: int,
    ) -> Any:
        """Long requests that each fit what is free when they come, and not all in the end."""
        self._run.move(
            moves.overcommit, rivals := self._all_named(rivals), first_is_urgent, stagger
        )
        self._run.move(moves.abort_victim, victim, which, manner)
        self._run.move(Client.step, steps)
        return multiple(*(shape.id for shape in rivals))

    @rule(
        capacity=among("batch", "slots", "half the slots"),
        excess=st.integers(-1, 1),
        waves=st.integers(1, 2),
        max_tokens=st.integers(1, 2),
    )
    def burst(self, capacity: str, excess: int, waves: int, max_tokens: int) -> None:
        """Waves of tiny requests: just under, at and over each capacity that the engine shows."""
        for _ in range(waves):
            self._run.move(moves.burst, self._run.new_id(), capacity, excess, max_tokens)

    @rule(
        opening=shapes,
        max_tokens=st.integers(1, 4),
        opens_another=once_in(5),
        steps_before=st.integers(0, 6),
        length=picks,
        limit=among(*[None] * 8, 1, 2, 3, 4),
        may_overflow=once_in(4),
        steps=few_steps,
        then_ends_input=once_in(4),
    )
    def converse(
        self,
        opening: Shape,
        max_tokens: int,
        opens_another: bool,
        steps_before: int,
        length: int,
        limit: int | None,
        may_overflow: bool,
        steps: int,
        then_ends_input: bool,
    ) -> None:
        """Give resumable requests more input, and open one first if there is none."""
        opening = self._named(opening)
        self._run.move(moves.open_session, opening, max_tokens, steps_before, opens_another)
        self._run.move(moves.append_to_sessions, length, limit, may_overflow)
        self._run.move(Client.step, steps)
        if then_ends_input:
            self._run.move(moves.end_a_sessions_input)

    @rule(
        shape=shapes,
        gives_up=once_in(3),
        manner=manners,
        which=picks,
        on_one_rank=st.booleans(),
        fails=once_in(3),
        steps=few_steps,
    )
    def transfer(
        self,
        shape: Shape,
        gives_up: bool,
        manner: Manner,
        which: int,
        on_one_rank: bool,
        fails: bool,
        steps: int,
    ) -> None:
        """A load or a send ends, perhaps after its request has. Of offloading's, the next fails."""
        self._run.move(moves.meet_transfer, self._named(shape), gives_up, manner)
        self._run.move(moves.end_transfer, which, on_one_rank, fails, steps)

    @rule(change=among(LoadAdapter, RemoveAdapter, RemoveAdapter), adapter=st.integers(1, 3))
    def change_adapters(self, change: type[LoadAdapter | RemoveAdapter], adapter: int) -> None:
        self._run.move(Client.do, change(adapter))

    @rule(first=shapes, again=plain_shapes, load=replacements)
    def replace_adapter(self, first: Shape, again: Shape, load: LoadAdapter) -> None:
        self._run.move(moves.replace_adapter, self._named(first), self._named(again), load)

    @rule(which=st.lists(picks, min_size=1, max_size=3), comes_to_rest=once_in(4))
    def call_methods(self, which: list[int], comes_to_rest: bool) -> None:
        self._run.move(moves.call_methods, which, comes_to_rest)

    @rule(large=shapes, small=plain_shapes, apart=among(1, 1, 2), times=st.integers(4, 8))
    def arrive_steadily(self, large: Shape, small: Shape, apart: int, times: int) -> None:
        self._run.move(moves.arrive_steadily, self._named(large), self._named(small), apart, times)

    @rule(force=st.booleans(), offloaded=st.booleans())
    def reset_prefix_cache(self, force: bool, offloaded: bool) -> None:
        self._run.move(moves.reset_prefix_cache, force, offloaded)

    @rule(
        what=among("unknown abort", "illegal add", "add while paused", "abort while paused"),
        shape=shapes,
        which=picks,
        manner=manners,
        pause=pauses,
        wakes=first_wakes,
    )
    def interrupt(
        self, what: str, shape: Shape, which: int, manner: Manner, pause: Pause, wakes: str
    ) -> None:
        """The rarer things that a client or an operator does."""
        shape = self._named(shape)
        if what == "unknown abort":
            self._run.move(Client.abort, shape.id, Manner())
        elif what == "illegal add":
            self._run.move(moves.add_illegal, shape)
        elif what == "add while paused":
            self._run.move(moves.while_paused, pause, wakes, Client.add, shape)
        else:
            self._run.move(moves.while_paused, pause, wakes, Client.abort_one, None, which, manner)
