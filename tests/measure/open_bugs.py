"""When a search that knows no fixture first meets each bug that is open in the newest vLLM."""

from collections import defaultdict
from dataclasses import replace
from operator import itemgetter

from conformance.search.machine import Lifecycle
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.write import dumps
from conformance.triage.evidence import FIXES, Judge
from conformance.triage.needs import still_shows
from tests.faults.catalog import patch_for
from tests.harness import engine_on, known_on
from tests.measure.catches import Timed

VERSION, STALL_SECONDS = "0.35.0", 60
_MOST_JUDGED = 40  # sightings for each bug, each on another engine
_NOT_BUGS = {"forced-reset-fails-on-load"}


class Generating(Timed):
    def _mutate(self):
        return False

    def _new_run(self, explores=False):
        return super()._new_run()


class _PlainRules(Lifecycle):
    """Less each rule that only puts together what the others can do."""

    serve = abort_in_phase = retry = give_up_late = None
    crowd = overcommit = branch = come_back = burst = harass = None


class WithPlainRules(Timed):
    machine = _PlainRules


def bugs():
    """Each that shows on `sim`, with its fixtures."""
    found = defaultdict(list)
    names = {name for each in known_on(VERSION).candidates.values() for name in each}
    for name in sorted(names - _NOT_BUGS):
        expect = shipped_fixtures()[name].expect
        if not expect.lack_on("sim"):
            found[expect.same_bug_as or name].append(name)
    return found


def first_meetings(search_class, seed, seconds):
    """When each bug was met. The time of starting engines counts."""
    with engine_on(VERSION, "sim") as engine:
        (search := search_class(engine, seconds, seed)).run()
        with engine.throwaway():
            met = {bug: _first(engine, search.met, names) for bug, names in bugs().items()}
    candidates = known_on(VERSION).candidates
    for _, signature, trace in {m[1]: m for m in search.met if m[1] not in candidates}.values():
        print(f"{signature} is no fixture's:\n{dumps(trace)}")
    return met


def _first(engine, met, names):
    """A sighting is a bug's if it has that bug's signature and needs, and passes with its fix."""
    known = known_on(VERSION)
    own = {s: tuple(n for n in each if n in names) for s, each in known.candidates.items()}
    judge = Judge(engine, replace(known, candidates=own))
    fitting = [(*each, name) for each in met for name in judge.fitting(*each[1:])[:1]]
    on_each_engine = {(each[1], repr(each[2].engine)): each for each in reversed(fitting)}
    for when, signature, trace, name in sorted(on_each_engine.values(), key=itemgetter(0))[
        :_MOST_JUDGED
    ]:
        assert not (obstacle := engine.fix(FIXES[name].edits)), obstacle
        if not still_shows(engine, trace, signature, as_first=True):
            return when
    return None


def overlapping_preemptions(seed):
    """Seconds to a fault that takes a preemption of a request whose last is still in flight."""
    with engine_on(VERSION, "sim") as engine:
        engine.patch(patch_for("stale-outputs-add-up"))
        (search := Timed(engine, STALL_SECONDS, seed)).run()
        engine.patch(patch_for(""))
        own = (each for each in search.met if not still_shows(engine, each[2], each[1]))
        return next(((at, signature.kind) for at, signature, _ in own), (None, None))
