"""Weigh the fixtures, try each open bug over HTTP, and write the results into the bugs' folders.

A fixture is weighed as a search weighs a new finding, on the newest release that has its bug, if
that is one of the newest two. With fixtures' names as arguments, only those are measured.
"""

import argparse
import json
from contextlib import ExitStack
from functools import cache

from conformance.bugs import records
from conformance.check.violations import Signature
from conformance.run.budget import Budget
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.triage.impact import harm_of, weigh
from conformance.triage.lift import Lifter
from conformance.triage.needs import needs_of
from conformance.versions import in_range
from tests.harness import BEFORE_NEWEST, NEWEST, engine_on
from tests.measure import findings, over_http

_SECONDS = 300
_RELEASES = NEWEST, BEFORE_NEWEST[0]


def signature_of(trace):
    return Signature(trace.expect.invariant, trace.expect.kind, trace.expect.cause)


def backend_for(trace):
    """Only `cpu` has answers that can be wrong."""
    expect = trace.expect
    has_answers = harm_of(signature_of(trace)) == "wrong output" and not expect.lack_on("cpu")
    return "cpu" if has_answers or expect.lack_on("sim") else "sim"


def release_for(trace):
    return next((each for each in _RELEASES if in_range(each, trace.expect.vllm)), None)


def weighed(engine, trace):
    found = replay(engine, trace).result.findings
    finding = next(each for each in found if trace.expect.matches(each.signature))
    finding.needs = needs_of(engine, trace, finding.signature)
    weigh(engine, finding, _SECONDS)
    return finding.impact._asdict()


def served(engine, trace, edits):
    """At full size, if it shows there."""
    if obstacle := over_http.obstacle(trace):
        return {"takes": obstacle}
    full = Lifter(engine, trace, signature_of(trace), Budget(engine, _SECONDS)).to_full_size()
    harm, with_fix = over_http.suffered(engine, full or trace, edits)
    return {"harm": harm, "with_fix": with_fix, "full_size": bool(full)}


def measure(engine, name):
    trace = shipped_fixtures()[name]
    results = {"impact": weighed(engine, trace)}
    if any(name == each.fixture for each in findings.open_bugs()):
        results["over_http"] = served(engine, trace, records.fixes()[name].edits)
    (bug,) = (bug for bug in records.bugs().values() if name in bug.fixes)
    text = json.dumps({**bug.measured, name: results}, indent=1, sort_keys=True)
    (records.FOLDER / bug.name / records.IMPACT).write_text(f"{text}\n")
    records.bugs.cache_clear()


def main():
    fixtures = {name: trace for name, trace in shipped_fixtures().items() if release_for(trace)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fixtures", nargs="*")
    names = parser.parse_args().fixtures or list(fixtures)
    if others := set(names) - fixtures.keys():
        parser.error(f"no fixture of {' or '.join(_RELEASES)}: {', '.join(sorted(others))}")
    for version in _RELEASES:
        with ExitStack() as stack:
            engine = cache(lambda backend, v=version: stack.enter_context(engine_on(v, backend)))
            for name in names:
                if release_for(fixtures[name]) == version:
                    measure(engine(backend_for(fixtures[name])), name)
                    print(name, flush=True)
    findings.main()


if __name__ == "__main__":
    main()
