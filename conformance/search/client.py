"""A client that turns picks into operations, and steers an engine into a wanted state."""

from collections.abc import Callable
from dataclasses import replace

from conformance.model.requests import Call, Phase
from conformance.observation.profile import Feature
from conformance.run.run import Run, needs
from conformance.search.shapes import Shape, chosen, length_for, longest_prompt, max_tokens_for
from conformance.trace.ops import STEP, Abort, Add, Named, Op, Prefix, Read, Step, fresh_ids

_STEERING_STEPS = 16


class Client:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.profile = run.profile
        self._ledger = run.ledger
        # Another client may have opened the run.
        taken = {op.id for op in run.ops if isinstance(op, Named)}
        self._ids = (name for name in fresh_ids() if name not in taken)

    def fresh_id(self) -> str:
        return next(self._ids)

    def can(self, op: Op) -> bool:
        return self.profile.features.issuperset(needs(op))

    def do(self, *ops: Op) -> None:
        for op in ops:
            if self.can(op):
                self.run.apply(op)

    def step(self, times: int) -> None:
        """Step while there is work. Steps with nothing to do have rules of their own."""
        for _ in range(times):
            if self._has_work():
                self.run.apply(STEP)

    def step_until(self, condition: Callable[[], object], step: Step = STEP) -> None:
        for _ in range(_STEERING_STEPS):
            if condition() or not self._has_work():
                return
            self.run.apply(step)

    def calls(self, phase: Phase | None = None) -> list[Call]:
        """Those with a request in this phase; with none given, all that are live."""
        if phase is Phase.ENDED:
            return [call for call in self._ledger.latest_call.values() if not call.is_open]
        live = (r.call for r in self._ledger.live() if phase is None or r.phase is phase)
        return [call for call in dict.fromkeys(live) if call.is_open]

    def sessions(self) -> list[Call]:
        return [call for call in self.calls() if call.add.resumable]

    def free_tokens(self) -> int:
        """About how long a request the blocks that are free now could hold."""
        groups = self.profile.groups
        paged = sum(group.kind == "attention" for group in groups)
        if not paged:
            return longest_prompt(self.profile)
        pool = next(p for p in self._ledger.snapshot.pools if p.for_running and not p.on_worker)
        states = (len(groups) - paged) * (1 + self.profile.lookahead)
        return (self.profile.blocks - pool.held - states - 1) // paged * self.profile.block_size

    def abort_one(self, phase: Phase | None, pick: int) -> None:
        if calls := self.calls(phase):
            self.abort(chosen(calls[::-1], pick).add.id, pick + len(self.run.ops))

    def abort(self, name: str, pick: int) -> None:
        """In any of the ways that this engine has."""
        racing = Abort(name, hang_up=pick % 2 == 1, mid_step=pick % 3 == 1)
        self.do(racing if self.can(racing) else Abort(name))

    def add(self, shape: Shape, *, name: str | None = None, like: str = "", **fixed: int) -> Add:
        """Add a request of this shape, but for the `fixed` fields. It may begin `like` another."""
        profile = self.profile
        prompt = fixed.pop("prompt", length_for(profile, shape.prompt))
        prompt = max(1, min(prompt, longest_prompt(profile)))
        max_tokens = fixed.pop("max_tokens", max_tokens_for(profile, prompt, shape.output))
        add = Add(name or self.fresh_id(), prompt, max_tokens)
        if Feature.PRIORITY in profile.features:
            add = replace(add, priority=fixed.pop("priority", chosen((0, 1, 2), shape.detail // 8)))
        add = self.with_trait(add, shape)
        if call := self._ledger.latest_call.get(like):
            add = self._beginning_as(call, add, shape.detail)
        self.do(add)
        return add

    def with_trait(self, add: Add, shape: Shape) -> Add:
        earlier, pick = self._ledger.calls[::-1], shape.detail
        if shape.trait == "stop":
            late = replace(add, stop_after=1 + pick % add.max_tokens)
            return late if self.can(late) else replace(add, stop_after=1)
        if shape.trait == "deaf" and self.can(Read(add.id)) and not add.resumable:
            return replace(add, reads=False)
        if shape.trait == "children":
            return replace(add, n=min(2 + pick % 2, self.profile.max_num_seqs))
        if shape.trait == "reused ID" and (ended := self.calls(Phase.ENDED)):
            return replace(add, id=chosen(ended[::-1], pick).add.id)
        if shape.trait == "prefix" and earlier:
            return self._beginning_as(chosen(earlier[:3], pick), add, pick)
        return add

    def _beginning_as(self, call: Call, add: Add, pick: int) -> Add:
        # All of its prompt, part of it, or its prompt and its answer, as in a next turn.
        whole = len(call.prompt)
        tokens = chosen((whole, add.prompt, whole // 2 + 1, whole + call.add.max_tokens), pick // 3)
        prompt = min(max(add.prompt, tokens + pick // 12 % 2), longest_prompt(self.profile))
        return replace(add, prompt=prompt, prefix=Prefix(call.add.id, min(tokens, prompt)))

    def _has_work(self) -> bool:
        ledger = self._ledger
        runnable = any(request.is_runnable for request in ledger.unsettled)
        return runnable and not (self.run.stopped or ledger.paused)
