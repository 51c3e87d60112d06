"""When a search that knows no fixture first meets each bug that is open in the newest vLLM."""

import time
from collections import defaultdict
from dataclasses import replace
from operator import itemgetter

from conformance.run.model_choice import choose_models
from conformance.search.search import Plan, Search
from conformance.trace.fixtures import shipped_fixtures
from conformance.triage.evidence import FIXES, Judge
from conformance.triage.needs import still_shows
from tests.harness import engine_on, known_on

VERSION = "0.35.0"
_MOST_JUDGED = 40  # sightings for each bug, each on another engine
_NOT_BUGS = {"forced-reset-fails-on-load"}


class Recording(Search):
    """Keeps each sighting, to be put down to its bug afterwards."""

    def __init__(self, engine, plan):
        super().__init__(engine, plan)
        self.met, self._began = [], time.monotonic()

    def _conclude(self, run):
        super()._conclude(run)
        self.is_over = time.monotonic() - self._began >= self.plan.seconds

    def _note_sightings(self, run, is_urgent=False):
        for signature, sighting in run.sightings.items():
            if not sighting.follows:
                when = time.monotonic() - self._began
                self.met.append((when, signature, self._trace_of(sighting.ops)))


class Generating(Recording):
    def _mutate(self):
        return False

    def _new_run(self, explores=False):
        return super()._new_run()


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
        first, *more = choose_models(engine.build, ["all"], seed)
        search = search_class(engine, Plan(first, seconds, seed, more_models=tuple(more)))
        result = search.run()
        with engine.throwaway():
            met = {bug: _first(engine, search.met, names) for bug, names in bugs().items()}
    return {"met": met, "transitions": result.transitions}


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
