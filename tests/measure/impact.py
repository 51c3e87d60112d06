"""Each bug that is open in the newest vLLM, weighed as a search weighs a new finding: on `cpu`, or
on `sim` where its fixture is sure to show only there. The [manual](../docs/impact.md) has the
experiments. A "no" says that this trace did not show it so, and another might.
"""

import json
import re
import sys
from contextlib import ExitStack
from functools import cache

from conformance.findings.impact import Impact
from conformance.releases.catalog import SUPPORTED
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.triage.impact import OF_FIXTURES, impact_of_fixture, weigh
from conformance.triage.needs import needs_of
from conformance.versions import in_range
from tests.harness import engine_on
from tests.measure import tables
from tests.measure.releases import backend_for

NEWEST = SUPPORTED[-1]
README = tables.REPORTS.parent / "README.md"
HEADLINE = re.compile(r"(?<=<!-- bugs -->\n).*(?=\n<!-- /bugs -->)", re.DOTALL)
OPEN = {n: t for n, t in shipped_fixtures().items() if in_range(NEWEST.version, t.expect.vllm)}
# vLLM's own message says that this is not supported yet.
_DOCUMENTED = ("forced-reset-fails-on-load",)
BUGS = [n for n, trace in OPEN.items() if not trace.expect.same_bug_as and n not in _DOCUMENTED]


def measured(engine, trace):
    found = replay(engine, trace).result.findings
    finding = next(each for each in found if each.signature.matches(trace.expect))
    finding.needs = needs_of(engine, trace, finding.signature)
    weigh(engine, finding, 300)
    return finding.impact._asdict()


def headline():
    realistic = [each for each in map(impact_of_fixture, BUGS) if each.is_realistic]
    wrong = sum(each.harm == "wrong output" for each in realistic)
    over_http = sum(each.caller == "HTTP client" for each in realistic)
    return (
        f"The fixtures hold {len(BUGS)} bugs that are open in vLLM {NEWEST.version}. "
        f"{len(realistic)} hold at realistic settings,\nand {len(BUGS) - len(realistic)} are "
        f"corner cases. Of the {len(realistic)}, {wrong} give wrong output, and an HTTP client can "
        f"cause {over_http}."
    )


def _row(name, impact):
    shows = (impact.cuda_sizes, impact.full_size, impact.roomy_pool, impact.instant_copies)
    return [
        f"[{name}](../fixtures/{name}.toml)",
        impact.harm,
        "" if impact.logprob_shift is None else f"{impact.logprob_shift:g}",
        impact.caller,
        ", ".join(f"`{need}`" for need in OPEN[name].expect.needs),
        *({True: "yes", False: "no", None: ""}[each] for each in shows),
    ]


def main():
    with ExitStack() as stack:
        engine = cache(lambda backend: stack.enter_context(engine_on(NEWEST.version, backend)))

        def measure(trace):
            return measured(engine(backend_for(NEWEST, trace)), trace)

        kept = json.loads(OF_FIXTURES.read_text()) if tables.is_kept(OF_FIXTURES) else {}
        every = {
            name: kept.get(name) or tables.part(f"impact {name}", measure, trace)
            for name, trace in OPEN.items()
        }
    OF_FIXTURES.write_text(f"{json.dumps(every, indent=1)}\n")
    README.write_text(HEADLINE.sub(headline(), README.read_text()))
    header = ["fixture", "harm", "shift", "who can cause it", "needs", "CUDA's sizes"]
    header += ["full size", "roomy pool", "instant copies"]
    ranked = sorted(((name, Impact(**every[name])) for name in BUGS), key=lambda pair: pair[1].rank)
    sections = []
    for title, wanted in (("## At realistic settings", True), ("## Corner cases", False)):
        rows = [_row(name, impact) for name, impact in ranked if impact.is_realistic == wanted]
        sections += [title, tables.table(header, rows)]
    tables.write("impact", "How much each open bug matters", __doc__, *sections)


if __name__ == "__main__":
    sys.exit(main())
