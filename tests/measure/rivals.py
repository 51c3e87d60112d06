"""Searches to measure ours against. They share its settings, checks and drain."""

from random import Random

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from conformance.search.client import Client
from conformance.search.search import Search
from conformance.trace.ops import (
    Abort,
    Add,
    Append,
    Finish,
    Pause,
    Prefix,
    ResetPrefixCache,
    Resume,
    Step,
)


class UniformMachine(RuleBasedStateMachine):
    """Each operation, ID, length and optional field is equally likely."""

    def __init__(self, run):
        super().__init__()
        self.client, self.calls = Client(run), run.ledger.latest_call

    @rule(seed=st.integers(0, 2**32))
    def operate(self, seed):
        random = Random(seed)
        for _ in range(5):
            self.client.do(*self._draw(random))

    def _draw(self, random):
        name, other = random.choices("abcdefgh", k=2)
        call, longest = self.calls.get(name), self.client.profile.max_model_len - 1
        prompt, max_tokens = random.randint(1, longest), random.randint(1, longest)
        kind = random.choice((Add, Step, Abort, Finish, Append, ResetPrefixCache, Pause, Resume))
        if kind is Add:
            options = {
                "n": min(2, self.client.profile.max_num_seqs),
                "priority": random.randint(0, 2),
                "stop_after": random.randint(1, max_tokens),
                "prefix": Prefix(other, random.randint(1, prompt)),
                "resumable": True,
            }
            fields = {key: value for key, value in options.items() if random.random() < 0.5}
            fields.pop("n" if "resumable" in fields else "", None)
            return [] if call and call.is_open else [Add(name, prompt, max_tokens, **fields)]
        if kind is Append:
            if not (call and call.add.resumable):
                return []
            room = longest - sum(call.inputs) - (len(call.inputs) + 1) * call.add.max_tokens
            return [Append(name, random.randint(1, room))] if room > 0 else []
        if kind is ResetPrefixCache:
            return [ResetPrefixCache(random.random() < 0.5)]
        return [kind(name) if kind in (Abort, Finish) else kind()]


class Uniform(Search):
    machine = UniformMachine


class Guided(Search):
    """Ours, with feedback: an engine serves on while its examples reach new abstract states."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._states = set()

    def _new_run(self):
        run = super()._new_run()
        self._reached_now, record = set(), run.ledger.record

        def record_state(*arguments):
            record(*arguments)
            self._reached_now.add(_abstract(run.ledger))

        run.ledger.record = record_state
        return run

    def _conclude(self, run):
        super()._conclude(run)
        # A new state earns back most of the example's steps. With none, they count twice.
        self._rota._steps_left += run.transitions * (
            0.75 if self._reached_now - self._states else -1
        )
        self._states |= self._reached_now


def _abstract(ledger):
    last, block = ledger.last, ledger.profile.block_size
    admitted = [(work, ledger.latest_request[work.name]) for work in last.work if work.tokens]
    return (
        type(last.op),
        frozenset(request.phase for request in ledger.unsettled),
        frozenset(request.furthest < request.call.context for request in last.preempted),
        frozenset((request.ended_by, request.ended_while) for request in last.ended),
        frozenset((w.start > 0, w.start % block > 0, r.preemptions > 0) for w, r in admitted),
        min(len(last.work), 2),
    )
