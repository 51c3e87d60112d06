"""Search with many fixes undone at once, and tell by replay which one each finding is due to.

A fix that is caught is put back, and the same search goes on. So all share one budget.
"""

from collections import Counter
from dataclasses import replace
from math import inf
from pathlib import Path

from conformance.search.comparison import Comparison
from conformance.search.machine import Lifecycle
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.write import dumps
from conformance.triage.baseline import Baseline
from conformance.triage.evidence import Judge
from conformance.triage.known import known_for
from conformance.triage.needs import still_shows
from tests.harness import engine_on
from tests.history import RELEASE, fixes, of_half

_UNDO = Path(__file__).with_name("undo.py")
# How often one signature is traced in vain before it is let be.
_MOST_TRIES = 3


def undo(engine, names):
    engine.patch(f"{_UNDO}::{','.join(names)}")


def batches(engine, names):
    """Each has undoings that apply together. One in a module that cannot be imported is in none."""
    found = [[]]
    with engine.throwaway():
        for name in names:
            for batch in (*found, []):
                if not engine.fix(tuple(edit for each in (*batch, name) for edit in _edits(each))):
                    found += [] if batch in found else [batch]
                    batch.append(name)
                    break
    return found


def _edits(name):
    return fixes()[name].undoing


def culprits(engine, names, shows):
    """Those that make it show alone, found by halving."""
    undo(engine, names)
    if not shows():
        return []
    half = len(names) // 2
    if not half:
        return names
    return culprits(engine, names[:half], shows) or culprits(engine, names[half:], shows)


class Hunt:
    """Mixed into a search. `caught` has, for each fix, the transitions that it took and how."""

    def __init__(self, engine, names, seed, transitions, *more, models=(), **flags):
        self.left, self.caught, self.on_stock, self._tries = list(names), {}, {}, Counter()
        undo(engine, names)
        model, *others = models or engine.build.presets
        plan = Plan(
            model,
            inf,
            seed,
            known=known_for(RELEASE),
            shrink_seconds=0,
            more_models=tuple(others),
            transitions=transitions,
            **flags,
        )
        super().__init__(engine, plan, lambda _: None, *more)

    def run(self):
        result = super().run()
        self._trace_back()
        return result

    def _conclude(self, run):
        super()._conclude(run)
        self._trace_back()
        self._restart_clock()

    def _trace_back(self):
        if not (due := [each for each in self._news() if self._tries[each[0]] < _MOST_TRIES]):
            return
        for key, trace, how in due:
            self._tries[key] += 1
            undo(self._engine, [])
            if self._shows(key, trace) and self._is_new(key, trace):
                self.on_stock[key], self._tries[key] = trace, _MOST_TRIES
                continue
            for name in culprits(self._engine, self.left, lambda: self._is_new(key, trace)):  # noqa: B023
                self.caught[name] = {"transitions": self.result.transitions, **how}
                self.left.remove(name)
                self._tries[key] = 0
            if self._tries[key] < _MOST_TRIES:
                self._forget(key)
        undo(self._engine, self.left)
        self.is_over = not self.left


class Fuzzing(Hunt, Search):
    def _news(self):
        return [
            (f.signature, f.trace, {"as": ": ".join(f.signature), "severity": f.violation.severity})
            for f in self.result.findings
            if f.is_new
        ]

    def _shows(self, signature, trace):
        return still_shows(self._engine, trace, signature)

    def _is_new(self, signature, trace):
        if not self._shows(signature, trace):
            return False
        with self._engine.throwaway():
            return not Judge(self._engine, self.plan.known).rule(signature, trace).known_as

    def _forget(self, signature):
        self.result.findings.remove(self._triage._findings.pop(signature))
        self._triage._waiting.pop(signature, None)
        del self._triage._pursuits[signature]


class Diffing(Hunt, Comparison):
    def _news(self):
        return [(each.what, each.trace, {"as": each.what}) for each in self.result.differences]

    def _shows(self, what, trace):
        return bool(self._builds.divergence(trace, what))

    _is_new = _shows

    def _forget(self, what):
        self.result.differences[:] = [d for d in self.result.differences if d.what != what]


def shard(kind, backend, half, seed, transitions, machine=Lifecycle, benchmark="history", **flags):
    """What one search caught of a half, and the known bugs' signatures that it met besides."""
    names = [fix.name for fix in of_half(half, benchmark)]
    with engine_on(RELEASE, backend, is_shown=kind == "diff") as engine:
        batch, *others = batches(engine, names)
        assert not others, "a half must fit one search, or it would get more than its budget"
        baseline = [Baseline(replace(engine.target, patch=None), engine)] * (kind == "diff")
        chosen = type("Chosen", (Diffing if baseline else Fuzzing,), {"machine": machine})
        result = (search := chosen(engine, batch, seed, transitions, *baseline, **flags)).run()
    return {
        "caught": search.caught,
        "known": sorted(": ".join(each.signature) for each in result.findings if each.known_as),
        "on_stock": {str(key): dumps(trace) for key, trace in search.on_stock.items()},
        "together": sorted(result.together),
        "combinations": result.combinations,
    }
