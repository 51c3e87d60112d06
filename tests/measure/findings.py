"""Write the findings, and the README's figures, from what `impact` has measured. No engine runs."""

import json
import re
import tomllib
from functools import cache
from pathlib import Path

from conformance.check.violations import Signature
from conformance.releases.catalog import SUPPORTED
from conformance.trace.fixtures import shipped_fixtures
from conformance.triage.impact import impact_of_fixture
from conformance.triage.lift import FULL_BLOCK
from conformance.versions import in_range
from tests.harness import NEWEST
from tests.measure import tables

README = tables.REPORTS.parent / "README.md"
REPORT, OVER_HTTP = tables.REPORTS / "findings.md", tables.REPORTS / "over-http.json"
HEADLINE = re.compile(r"(?<=<!-- bugs -->\n).*(?=\n<!-- /bugs -->)", re.DOTALL)
NOTES = tomllib.loads(Path(__file__).with_name("bug_notes.toml").read_text())
OPEN = {n: t for n, t in shipped_fixtures().items() if in_range(NEWEST, t.expect.vllm)}
# vLLM's own message says that this is not supported yet.
_DOCUMENTED = "forced-reset-fails-on-load"
_V1 = [release.version for release in SUPPORTED if not release.has_v0]

_METHOD = f"""Written by `python -m tests.measure.impact`. **Nothing here has run on a GPU**: the models are tiny
presets with seeded weights, on the `sim` and `cpu` backends. Each bug has a fixture, which
`vllm-conformance replay NAME` runs, and a [small fix](../conformance/triage/fixes_v1.py) under which the
fixture passes. The fixes confirm a cause and are not fit to merge; some bugs have [a patch](patches.md).

| label | the experiment that earns it |
| --- | --- |
| full size | The trace, stretched to blocks of at least {FULL_BLOCK} tokens, shows the same finding |
| roomy pool | It still shows with a pool 16 times as large |
| over HTTP | The trace's requests are sent to a real `vllm serve` with the Python front end and no probes, at full size if it shows there. We choose only when the core steps, so that they arrive in the trace's order. A crash is a server that fails its health check. A stall is no answer in 500 spare steps. Wrong output is other tokens, or fewer vectors, than the request gets alone from a plain server. The harm must go with the fix |
| material | The client suffered that at full size and, if it is a stall, the bug shows in a roomy pool |

The server's settings are the fixture's, and "needs" lists those without which the bug goes. "Not tried" is no
evidence either way: the experiment has one server, and none of our own connectors. Nor is "no harm seen" much: a
client does not see a leak, and a bug that is not about answers runs on `sim` if it can, where no model runs.
"Shift" is the most that a logprob moves at full size. The [manual](../docs/impact.md) has the other experiments.

Descriptions and causes are model-written, from reading vLLM's code. "Reports found" lists what a search of a stored
copy of vLLM's tracker gave. That copy ends near report 58,000, and 0.36.0 cites report 70,632, so a bug with none
listed may well have been reported. "Releases" are the supported ones on which a fixture shows the bug. Connectors cannot be
observed before 0.34.0, and V1 not before 0.26.0."""  # noqa: E501


def _open_bugs():
    """Each with the fixture that stands for it: its own, or another where that no longer shows."""
    bugs = {name: name for name, trace in OPEN.items() if not trace.expect.same_bug_as}
    for name, trace in OPEN.items():
        bugs.setdefault(trace.expect.same_bug_as or name, name)
    del bugs[_DOCUMENTED]
    return bugs


BUGS = _open_bugs()


def signature_of(trace):
    return Signature(trace.expect.invariant, trace.expect.kind, trace.expect.cause)


@cache
def _served():
    return json.loads(OVER_HTTP.read_text())


def harm_over_http(served):
    """Harm that outlives the fix is not this bug's."""
    return None if served.get("with_fix") else served.get("harm")


def is_material(served, impact):
    harm = harm_over_http(served)
    return bool(harm and served["full_size"] and (harm != "stall" or impact.roomy_pool))


def _material():
    return [b for b, name in BUGS.items() if is_material(_served()[name], impact_of_fixture(name))]


def headline():
    served = [_served()[name] for name in BUGS.values()]
    full = sum(bool(impact_of_fixture(name).full_size) for name in BUGS.values())
    tried = sum("takes" not in each for each in served)
    reached = sum(bool(harm_over_http(each)) for each in served)
    harms = [_served()[BUGS[bug]]["harm"] for bug in _material()]
    kinds = ", ".join(f"{harm} {harms.count(harm)}" for harm in ("wrong output", "crash", "stall"))
    return (
        f"The fixtures hold {len(BUGS)} bugs that are open in vLLM {NEWEST}, and {full} of them "
        f"show with blocks of a deployment's size.\nA real `vllm serve` and a plain HTTP client "
        f"can play the traces of {tried}, and the client suffered from {reached}.\nFor {len(harms)}"
        f" the harm is material: it comes at that size, and is no stall that a larger pool cures "
        f"({kinds})."
    )


def _link(name):
    return f"[{name}](../fixtures/{name}.toml)"


def _releases(bug):
    expects = (each.expect for each in shipped_fixtures().values())
    ranges = [*shipped_fixtures()[bug].expect.vllm]
    ranges += [each for expect in expects if expect.same_bug_as == bug for each in expect.vllm]
    first, *later = (version for version in _V1 if in_range(version, ranges))
    return f"{first} to {later[-1]}" if later else first


def _over_http(served):
    if "takes" in served:
        return f"not tried: it takes {served['takes']}"
    if served["with_fix"]:
        return f"{served['with_fix']} with the fix too"
    return served["harm"] or "no harm seen"


def _measured_row(name):
    impact = impact_of_fixture(name)
    return [
        _link(name),
        impact.harm,
        _over_http(_served()[name]),
        *({True: "yes", False: "no", None: ""}[e] for e in (impact.full_size, impact.roomy_pool)),
        "" if impact.logprob_shift is None else f"{impact.logprob_shift:g}",
        ", ".join(f"`{need}`" for need in OPEN[name].expect.needs),
    ]


def _described(bugs, last_key, last_title):
    rows = [
        [
            _link(BUGS.get(bug, bug)),
            *(NOTES[bug][key] for key in ("suffers", "at_fault")),
            _releases(bug),
            *(NOTES[bug].get(key, "") for key in ("reports", last_key)),
        ]
        for bug in bugs
    ]
    header = ["fixture", "what a user suffers", "at fault", "releases", "reports found", last_title]
    return tables.table(header, rows)


def report():
    ranked = sorted(BUGS, key=lambda bug: (impact_of_fixture(BUGS[bug]).rank, bug))
    material = [bug for bug in ranked if bug in _material()]
    others = [bug for bug in ranked if bug not in material]
    header = ["fixture", "its check says", "over HTTP", "full size", "roomy pool", "shift", "needs"]
    sections = ["# Findings", _METHOD, f"## Open in vLLM {NEWEST}", headline()]
    for title, bugs in (("Material harm to an HTTP client", material), ("The others", others)):
        measured = tables.table(header, [_measured_row(BUGS[bug]) for bug in bugs])
        sections += [f"### {title}", measured, _described(bugs, "origin", "first met by")]
    sections += [
        f"{_link(_DOCUMENTED)} is not counted. vLLM's own message says that a forced reset during "
        "a load or a send is not supported yet. It has a fixture so that a search knows it.",
        "## No longer shown in V1",
        "The release after the last one listed passes or refuses the trace.",
        _described([bug for bug in NOTES if bug not in BUGS], "ended", "what changed"),
        "## V0",
        "The other fixtures are [bugs of the V0 engine](findings-v0.md).",
    ]
    return "\n\n".join(sections) + "\n"


def main():
    REPORT.write_text(report())
    README.write_text(HEADLINE.sub(headline(), README.read_text()))


if __name__ == "__main__":
    main()
