"""Weigh each open bug, try it over HTTP, and write the findings.

A fixture is weighed on the newest release that has its bug, as a search weighs a new finding.
With fixtures' names as arguments, only those are measured, and the others keep their results.
"""

import json
import sys
from contextlib import ExitStack
from functools import cache

from conformance.run.budget import Budget
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.triage.evidence import FIXES
from conformance.triage.impact import OF_FIXTURES, harm_of, weigh
from conformance.triage.lift import Lifter
from conformance.triage.needs import needs_of
from conformance.versions import in_range
from tests.harness import BEFORE_NEWEST, NEWEST, engine_on
from tests.measure import findings, over_http, tables
from tests.measure.findings import BUGS, OPEN, signature_of

_SECONDS = 300


def backend_for(trace):
    """Only `cpu` has answers that can be wrong."""
    expect = trace.expect
    has_answers = harm_of(signature_of(trace)) == "wrong output" and not expect.lack_on("cpu")
    return "cpu" if has_answers or expect.lack_on("sim") else "sim"


def weighed(engine, trace):
    found = replay(engine, trace).result.findings
    finding = next(each for each in found if trace.expect.matches(each.signature))
    finding.needs = needs_of(engine, trace, finding.signature)
    weigh(engine, finding, _SECONDS)
    return finding.impact._asdict()


def served(engine, name):
    """At full size, if it shows there."""
    trace = OPEN[name]
    if obstacle := over_http.obstacle(trace):
        return {"takes": obstacle}
    full = Lifter(engine, trace, signature_of(trace), Budget(engine, _SECONDS)).to_full_size()
    harm, with_fix = over_http.suffered(engine, full or trace, FIXES[name].edits)
    return {"harm": harm, "with_fix": with_fix, "full_size": bool(full)}


def main():
    named = [each for each in sys.argv[1:] if each != "--resume"]
    impacts, over = (
        {n: each for n, each in json.loads(path.read_text()).items() if named and n not in named}
        for path in (OF_FIXTURES, findings.OVER_HTTP)
    )
    for version in (NEWEST, BEFORE_NEWEST[0]):
        with ExitStack() as stack:
            engine = cache(lambda backend, v=version: stack.enter_context(engine_on(v, backend)))

            def on_engine(function, trace, argument, engine=engine):
                return function(engine(backend_for(trace)), argument)

            for name, trace in shipped_fixtures().items():
                if name not in impacts and in_range(version, trace.expect.vllm):
                    impacts[name] = tables.part(f"impact {name}", on_engine, weighed, trace, trace)
            for name in BUGS.values() if version == NEWEST else ():
                if name not in over:
                    over[name] = tables.part(f"http {name}", on_engine, served, OPEN[name], name)
    for path, measured in ((OF_FIXTURES, impacts), (findings.OVER_HTTP, over)):
        path.write_text(f"{json.dumps(measured, indent=1, sort_keys=True)}\n")
    findings.main()


if __name__ == "__main__":
    main()
