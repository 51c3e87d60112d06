"""Make a trace like a fixture's, which may show its bug under a deployment's other features."""

from collections.abc import Callable
from dataclasses import fields, replace
from random import Random
from typing import Any

from conformance.errors import BadInput
from conformance.observation.profile import Feature, Profile
from conformance.search.shapes import PICKS, length_for, longest_prompt, max_tokens_for
from conformance.trace.contradictions import refuse_contradictions
from conformance.trace.ops import (
    STEP,
    Abort,
    AbortPrefill,
    Add,
    Append,
    DelayMessages,
    DeliverMessages,
    FailCopy,
    Finish,
    HandOver,
    Named,
    Op,
    Pause,
    Prefix,
    ResetPrefixCache,
    Resume,
    Step,
    StepPrefill,
    Transfer,
    Wait,
    fresh_ids,
    renamed,
)

_MOST_OPERATIONS, _LONGEST_ANSWER = 150, 40
_FIXED = (Step, StepPrefill, Finish, HandOver)
_DISRUPTIONS = (ResetPrefixCache, Append, Transfer, FailCopy)
# These go only with some other fields, or only on one front.
_OF_CLIENTS = ("slow_send", "as_text", "twice")
_AMOUNTS = ("prompt", "max_tokens", "remote", "priority", "stop_after", "seconds")


class Mutator:
    def __init__(self, random: Random, profile: Profile, other: Callable[[], tuple[Op, ...]]):
        """`other` gives the operations of another trace."""
        self._random, self._profile, self._other = random, profile, other
        self._ops: list[Op] = []

    def mutated(self, ops: tuple[Op, ...]) -> tuple[Op, ...]:
        self._ops = list(ops) or [STEP]
        changes = (
            *[self._change_a_field] * 4,
            *[self._insert] * 3,
            *[self._disrupt_again] * 3,
            *[self._add_a_relative] * 2,
            self._drop,
            self._drop_the_opening,
            self._move,
            self._repeat,
            self._splice,
        )
        for _ in range(self._random.choice((1, 2, 2, 3, 4, 6))):
            self._random.choice(changes)()
        return tuple(self._ops[-_MOST_OPERATIONS:])

    def _place(self) -> int:
        """Mostly near the end, where the trace reached what was new."""
        return len(self._ops) - 1 - int(len(self._ops) * self._random.random() ** 2)

    def _latest_add(self, place: int) -> Add | None:
        adds = [op for op in self._ops[: place + 1] if isinstance(op, Add)][-3:]
        return self._random.choice(adds) if adds else None

    def _new_id(self) -> str:
        taken = {op.id for op in self._ops if isinstance(op, Named)}
        return next(name for name in fresh_ids() if name not in taken)

    def _nudged(self, amount: int, most: int) -> int:
        block, random = self._profile.block_size, self._random
        edge = length_for(self._profile, random.randrange(PICKS))
        near = (amount + step for step in (-1, 1, -2, 2, -block, block, -amount % block))
        return max(1, min(random.choice((*near, edge, most)), most))

    def _change_a_field(self) -> None:
        places = [at for at, op in enumerate(self._ops) if not isinstance(op, _FIXED)]
        if not places:
            return
        op = self._ops[place := places[-1 - int(len(places) * self._random.random() ** 2)]]
        flags = (f.name for f in fields(op) if type(getattr(op, f.name)) is bool)
        names = [name for name in flags if name not in _OF_CLIENTS]
        amounts = [name for name in _AMOUNTS if getattr(op, name, None)]
        if not (choices := amounts if amounts and self._random.random() < 0.8 else names):
            return
        value = getattr(op, name := self._random.choice(choices))
        most = longest_prompt(self._profile) if name in ("prompt", "remote") else _LONGEST_ANSWER
        change: dict[str, Any] = {name: self._nudged(value, most) if name in amounts else not value}
        if isinstance(changed := replace(op, **change), Add):
            changed = changed.with_prompt(changed.prompt)
        try:
            refuse_contradictions(changed)
        except BadInput:
            return
        self._ops[place] = changed

    def _disruption(self, place: int) -> list[Op]:
        add, random = self._latest_add(place), self._random
        name = add.id if add else "nobody"
        prompt = length_for(self._profile, random.randrange(PICKS))
        answer = max_tokens_for(self._profile, prompt, random.randrange(PICKS))
        choices: list[list[Op]] = [
            [Abort(name)],
            [Add(self._new_id(), prompt, answer, priority=random.randrange(-1, 2))],
            [Add(self._new_id(), prompt, answer, priority=-1)],
            [ResetPrefixCache(force=True)],
            [Pause(), STEP, Resume()],
        ]
        if add and add.resumable:
            choices.append([Append(name, prompt)])
        if add and add.is_scripted:
            choices.append([Transfer(name, fails=random.random() < 0.3)])
        if Feature.FAILING_COPIES in self._profile.features:
            choices.append([FailCopy(loads=random.random() < 0.6)])
        if pairing := self._profile.pairing:
            lost, late = DeliverMessages(random.random() < 0.5), Wait(pairing.lease // 2 + 1)
            choices += [[Transfer(name, fails=random.random() < 0.3)], [AbortPrefill(name)], [late]]
            choices += [[StepPrefill()], [HandOver(name)], [DelayMessages()], [lost]]
        return random.choice(choices)

    def _insert(self) -> None:
        place = self._place() + 1
        self._ops[place:place] = self._random.choice(([STEP], self._disruption(place)))

    def _disrupt_again(self) -> None:
        """The same again and again, a step or so apart, so that the last is still in flight."""
        place = self._place() + 1
        disruption, apart = self._disruption(place), self._random.choice((0, 1, 1, 1, 2))
        # Mostly one that the trace has, since that met a request to disrupt.
        own = [at for at, op in enumerate(self._ops) if isinstance(op, _DISRUPTIONS)]
        if own and self._random.random() < 0.7:
            place = self._random.choice(own[-3:])
            disruption = [self._ops[place]]
        for _ in range(self._random.randint(2, 4)):
            self._ops[place:place] = [*self._anew(disruption), *[STEP] * apart]

    def _add_a_relative(self) -> None:
        """A request that begins as an earlier one does, or goes on from it."""
        if add := self._latest_add(place := self._place()):
            longest = longest_prompt(self._profile)
            whole = self._random.choice((add.prompt, add.prompt + add.max_tokens))
            shared = self._random.choice((min(whole, longest), self._nudged(whole, longest)))
            prompt = max(shared, self._nudged(shared + 1, longest))
            relative = replace(add, id=self._new_id(), count=None, prefix=Prefix(add.id, shared))
            self._ops.insert(place + 1, relative.with_prompt(prompt))

    def _drop(self) -> None:
        place = self._place()
        del self._ops[place : place + self._random.choice((1, 1, 2, 4))]
        self._ops = self._ops or [STEP]

    def _drop_the_opening(self) -> None:
        del self._ops[: self._random.randrange(len(self._ops))]

    def _move(self) -> None:
        op = self._ops.pop(place := self._place())
        self._ops.insert(max(0, place + self._random.choice((-3, -2, -1, 1, 2, 3))), op)

    def _repeat(self) -> None:
        end = self._place() + 1
        self._ops[end:end] = self._anew(self._ops[max(0, end - self._random.randint(1, 8)) : end])

    def _splice(self) -> None:
        """The end of another trace, woven into the end of this one."""
        place = self._place()
        for op in self._anew(list(self._other()[-self._random.randint(4, 30) :])):
            self._ops.insert(place, op)
            place += self._random.choice((1, 1, 2))

    def _anew(self, ops: list[Op]) -> list[Op]:
        """With new IDs for the requests that they add."""
        taken = {op.id for op in (*self._ops, *ops) if isinstance(op, Named)}
        unused = (name for name in fresh_ids() if name not in taken)
        names = {op.id: next(unused) for op in ops if isinstance(op, Add)}
        return [renamed(op, lambda name: names.get(name, name)) for op in ops]
