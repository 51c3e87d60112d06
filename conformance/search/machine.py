"""The stateful machine over add, abort, step and finish.

Hypothesis switches a random share of the rules off in each example. So most rules are compound:
each reaches its situation alone, and the mix varies what surrounds it. No rule knows of any bug.
`Run` checks the invariants after every transition, and ignores operations once one has failed.
"""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from conformance.model.requests import Phase
from conformance.run.run import Run
from conformance.search.client import Client
from conformance.search.shapes import Shape, chosen, length_for, longest_prompt, picks, shapes
from conformance.trace.ops import (
    Abort,
    Add,
    Append,
    Finish,
    Pause,
    ResetPrefixCache,
    Resume,
    Step,
)

_few = st.integers(0, 3)
_PHASES = (Phase.WAITING, Phase.PREFILL, Phase.DECODE, Phase.ENDED)


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self._client = Client(run)
        self._profile = run.profile

    @rule(shape=shapes, steps=_few)
    def add(self, shape: Shape, steps: int) -> None:
        self._client.add(shape)
        self._client.step(steps)

    @rule(times=st.integers(1, 4))
    def step(self, times: int) -> None:
        self._client.do(Step(times))

    @rule(pick=picks, steps=_few)
    def abort(self, pick: int, steps: int) -> None:
        if pick % 5:
            self._client.abort_one(None, pick // 5)
        else:
            self._client.do(Abort(self._client.fresh_id()))
        self._client.step(steps)

    @rule(shape=shapes, steps=_few)
    def retry(self, shape: Shape, steps: int) -> None:
        """Give up on a request, and send another under the same ID at once."""
        client = self._client
        if not client.calls(Phase.DECODE):
            client.add(shape)
            client.step(steps)
        client.abort_one(None, shape.detail)
        if (call := client.run.ledger.last.call) and call.aborted:
            client.add(shape._replace(prompt=shape.output, trait="plain"), name=call.add.id)
            client.step(steps)

    @rule(pick=picks)
    def finish(self, pick: int) -> None:
        if calls := self._client.calls():
            self._client.do(Finish(chosen(calls, pick).add.id))

    @rule(shape=shapes, step_after=st.booleans())
    def serve(self, shape: Shape, step_after: bool) -> None:
        self._client.do(Finish(self._client.add(shape).id))
        if step_after:
            self._client.do(Step())

    @rule(phase=st.sampled_from(_PHASES), shape=shapes, steps=_few)
    def abort_in_phase(self, phase: Phase, shape: Shape, steps: int) -> None:
        client = self._client
        if not client.calls(phase):
            if phase is Phase.PREFILL:
                client.add(shape, prompt=self._profile.chunk + 1 + shape.prompt % 8)
            else:
                client.add(shape)
            client.step_until(lambda: client.calls(phase))
        client.abort_one(phase, shape.detail)
        client.step(steps)

    @rule(shape=shapes, pick=picks)
    def give_up_late(self, shape: Shape, pick: int) -> None:
        """Abort as a request ends. With streams, the front end may not yet know that it has."""
        client = self._client
        name = client.add(shape, max_tokens=1 + shape.output % 3).id
        held = Step(hold=client.can(Step(hold=True)))
        client.step_until(lambda: name not in [call.add.id for call in client.calls()], held)
        client.abort(name, pick)
        if pick % 4 == 0 and client.run.ledger.last.call:
            client.add(shape._replace(trait="plain"), name=name)
        client.step(pick // 6 % 3)

    @rule(crowd=st.lists(shapes, min_size=2, max_size=3), stagger=_few, then=picks)
    def crowd(self, crowd: list[Shape], stagger: int, then: int) -> None:
        """Requests that fill the pool together and then outgrow it, the last most urgent."""
        client, block = self._client, self._profile.block_size
        paged = max(1, sum(group.kind == "attention" for group in self._profile.groups))
        states = 2 * (len(self._profile.groups) - paged)
        share = max(1, (self._profile.blocks // len(crowd) - states) // paged) * block
        for place, shape in enumerate(crowd):
            prompt = share + chosen((-1, 0, -2, 1, -block, block + 1), shape.prompt)
            growth = min(2 + shape.output % (2 * block), 16)
            client.add(shape, prompt=prompt, max_tokens=growth, priority=len(crowd) - place)
            client.step(stagger)
        client.step_until(lambda: client.calls(Phase.PREEMPTED))
        if then % 3:
            client.abort_one(chosen((Phase.PREEMPTED, None), then // 3), then // 6)
        client.step(then % 4)

    @rule(rivals=st.tuples(shapes, shapes, shapes), then=picks)
    def overcommit(self, rivals: tuple[Shape, ...], then: int) -> None:
        """Long requests that each fit what is free when they come, and not all in the end."""
        client, block = self._client, self._profile.block_size
        for place, shape in enumerate(rivals[: 2 + (then % 4 == 0)]):
            room = min(client.free_tokens(), longest_prompt(self._profile))
            prompt = room - chosen((0, 1, block, block + 1, 2 * block, room // 2), shape.prompt)
            priority = place if then % 5 == 0 else 2 - place
            client.add(shape, prompt=prompt, priority=priority)
            client.step(1 + (shape.detail % 4 == 0))
        client.step_until(lambda: client.calls(Phase.PREEMPTED))
        # Mostly the one that won, so that the loser comes back to what is left of its blocks.
        running = Phase.PREFILL if client.calls(Phase.PREFILL) else Phase.DECODE
        if phase := chosen((running, running, running, Phase.PREEMPTED, None), then // 6):
            client.abort_one(phase, then // 30)
        client.step(1 + then % 5)

    @rule(shape=shapes, others=st.tuples(shapes, shapes), head_start=picks)
    def branch(self, shape: Shape, others: tuple[Shape, ...], head_start: int) -> None:
        """Requests that begin as another does, and come together while or after it runs."""
        client = self._client
        trunk = client.add(shape)
        if head_start % 3:
            client.step(head_start // 3 % 4)
        else:
            client.do(Finish(trunk.id))
        for other in others:
            client.add(other._replace(trait="prefix"))
        client.step(1 + head_start // 12 % 3)

    @rule(shape=shapes, others=st.tuples(shapes, shapes), pick=picks)
    def come_back(self, shape: Shape, others: tuple[Shape, ...], pick: int) -> None:
        """Requests that begin as an earlier one did, once its blocks have left the cache."""
        client = self._client
        first = client.add(shape)
        client.do(Finish(first.id))
        if pick % 2:
            client.do(Step(1 + pick // 2 % 4), ResetPrefixCache())
        else:
            crowding = client.add(others[0]._replace(trait="plain"), prompt=client.free_tokens())
            client.do(Finish(crowding.id))
        for other in others[: 1 + pick // 8 % 2]:
            client.add(other._replace(trait="plain"), like=first.id)
        client.step(pick % 5)
        if pick % 3 == 0:
            client.abort_one(None, shape.detail)

    @rule(size=picks, waves=st.integers(1, 2), max_tokens=st.integers(1, 2))
    def burst(self, size: int, waves: int, max_tokens: int) -> None:
        """Waves of tiny requests: just under, at and over each capacity that the engine shows."""
        batch, slots = self._profile.max_num_seqs, self._profile.slots
        capacity = min(chosen((batch, slots, slots // 2 + 1), size), 2 * batch)
        count = max(1, capacity + chosen((0, 1, -1), size // 3))
        for _ in range(waves):
            name = self._client.fresh_id()
            self._client.do(Add(name, 1, max_tokens, count=count), Finish(f"{name}0"))

    @rule(shape=shapes, steps=st.integers(0, 6), pick=picks)
    def converse(self, shape: Shape, steps: int, pick: int) -> None:
        """Give resumable requests more input, starting one if there is none, and at times more."""
        client, profile = self._client, self._profile
        if not client.sessions() or pick % 5 == 1:
            prompt = (length_for(profile, shape.prompt) + 1) // 2
            add = Add(client.fresh_id(), prompt, 1 + shape.output % 4, resumable=True)
            client.do(client.with_trait(add, shape) if shape.trait != "children" else add)
            client.step(steps)
        limit = chosen((None, None, 1 + shape.output // 4 % 4), pick // 5)
        length, may_overflow = (length_for(profile, pick) + 1) // 2, shape.detail % 4 == 1
        for call in client.sessions()[:2]:
            answers = sum(asked.max_tokens for asked in call.asked) + (limit or call.add.max_tokens)
            room = longest_prompt(profile) - sum(call.inputs) - answers
            if (fitted := length if may_overflow else min(room, length)) > 0:
                client.do(Append(call.add.id, fitted, limit))
        client.step(pick % 4)

    @rule(shape=shapes, pick=picks)
    def interrupt(self, shape: Shape, pick: int) -> None:
        """The rarer things that a client or an operator does."""
        client, limit = self._client, self._profile.max_model_len
        what = chosen(("illegal add", "reset", "forced reset", "pause"), pick)
        if what == "illegal add":
            client.do(Add(client.fresh_id(), chosen((limit + 1, limit, 0), shape.prompt), 1))
        elif what == "pause" and client.can(Pause()):
            client.do(Pause(), Step())
            if pick // 4 % 2:
                client.add(shape)
            else:
                client.abort_one(None, shape.detail)
            client.do(Step(), Resume())
        elif what != "pause":
            offloaded = self._profile.offloads and pick // 4 % 2 == 1
            client.do(ResetPrefixCache(what == "forced reset", offloaded))
