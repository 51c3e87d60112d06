"""A search with no triage, and a digest of all that it saw, to tell whether two ran alike."""

import re
from hashlib import sha256
from math import inf

from conformance.search.loop import ExampleLoop
from conformance.search.plan import Plan
from tests.harness import NEWEST, engine_on


def _spelled(value):
    """Each process would list a set in an order of its own."""
    members = r"(?<=frozenset\(\{)[^}]*"
    return re.sub(members, lambda found: str(sorted(found[0].split(", "))), repr(value))


class NoTriage(ExampleLoop):
    def __init__(self, engine, models, front, seed, transitions, **pinned):
        model, *others = models
        plan = Plan(
            model,
            inf,
            seed,
            front=front,
            more_models=tuple(others),
            transitions=transitions,
            pinned=pinned,
        )
        super().__init__(engine, plan)
        self.digest = sha256()

    def _note_example(self, run, trace):
        steady = ("call", "work", "pools", "tokens", "response")
        seen = [[moment.parts.get(part) for part in steady] for moment in run.moments]
        self.digest.update(_spelled((trace, seen, list(run.sightings))).encode())

    def _note_crash(self, crash, trace):
        self.digest.update(repr(trace).encode())

    _replay_earlier = _note_refusal = _finish = lambda *_: False

    def _experiments(self):
        return ()


def again_and_again(times, *search, **pinned):
    """Each time on new engines."""
    digests = []
    with engine_on(NEWEST, "sim", is_shown=True) as engine:
        for _ in range(times):
            engine.discard()
            (done := NoTriage(engine, *search, **pinned)).run()
            digests.append(done.digest.hexdigest())
    return {"digests": digests, "transitions": done.result.transitions}
