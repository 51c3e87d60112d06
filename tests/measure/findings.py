"""Write reports/findings.md, and the README's figures, from the bugs' folders. No engine runs."""

import re
from itertools import groupby
from typing import NamedTuple

from conformance.bugs.records import FOLDER, PATCH, Bug, bugs
from conformance.findings.impact import Impact
from conformance.releases.catalog import VERSIONS
from conformance.trace.fixtures import shipped_fixtures
from conformance.triage.lift import FULL_BLOCK
from conformance.versions import in_range
from tests.harness import NEWEST
from tests.measure import tables

README, REPORT = tables.REPORTS.parent / "README.md", tables.REPORTS / "findings.md"
OPEN = {n: t for n, t in shipped_fixtures().items() if in_range(NEWEST, t.expect.vllm)}
_HEADLINE = re.compile(r"(?<=<!-- bugs -->\n).*(?=\n<!-- /bugs -->)", re.DOTALL)
_NOT_MEASURED = "not measured"

_METHOD = f"""\
Written by `python -m tests.measure.findings` from [the bugs' folders](../conformance/bugs).
**Nothing here has run on a GPU**: the models are tiny presets with seeded weights, on the `sim` and
`cpu` backends. `vllm-conformance replay FIXTURE` shows a bug. Its folder has a small fix under
which the fixture passes, which confirms the cause and is not fit to merge. The five worst also
have a patch, with a test in vLLM's style that fails without it. Ten files of vLLM's own tests, of
the scheduler, its caches and the poolers, pass with all five. None has been sent to vLLM.

Descriptions, causes, fixes and patches are model-written, from reading vLLM's code. The reports are
what a search of a stored copy of vLLM's tracker gave. That copy ends near report 58,000, and 0.36.0
cites report 70,632, so a bug with none may well have been reported. Releases are the supported ones
on which a fixture shows the bug. Connectors cannot be observed before 0.34.0, nor V1 before 0.26.0.

- **Full size**: the trace, stretched to blocks of {FULL_BLOCK} tokens or more, still shows it.
  "Shift" is the most that a logprob then moves.
- **Roomy pool**: it still shows with a pool 16 times as large.
- **Over HTTP**: the trace's requests go to a real `vllm serve` with the fixture's settings, the
  Python front end and no probes, at full size if it shows there. We choose only when the core
  steps, so that they arrive in the trace's order. A crash is a failed health check. A stall is no
  answer in 500 spare steps. Wrong output is other tokens, or fewer vectors, than the request gets
  alone from a plain server. The harm must go with the fix.
- **Material**: the client suffered at full size and, if from a stall, it shows in a roomy pool.
- **Needs**: what the bug goes away without.

"Takes" names what kept a trace from being tried over HTTP, and is no evidence either way: the
experiment has one server, and none of our own connectors. Nor is "none seen" much: a client does
not see a leak, and a bug that is not about answers runs on `sim` if it can, where no model runs."""


class OpenBug(NamedTuple):
    bug: Bug
    fixture: str  # the one that names it, or another where that no longer shows
    impact: Impact | None
    served: dict


def open_bugs():
    """The worst first, and last those that have not been measured."""
    found = []
    for bug in bugs().values():
        showing = [name for name in (bug.name, *sorted(bug.fixes)) if name in OPEN]
        if showing and not bug.documented:
            measured = bug.measured.get(showing[0], {})
            impact = Impact(**measured["impact"]) if "impact" in measured else None
            found.append(OpenBug(bug, showing[0], impact, measured.get("over_http", {})))
    return sorted(found, key=lambda each: (not each.impact, each.impact and each.impact.rank))


def harm_over_http(served):
    """Harm that outlives the fix is not this bug's."""
    return None if served.get("with_fix") else served.get("harm")


def is_material(served, impact):
    harm = harm_over_http(served)
    return bool(harm and served["full_size"] and (harm != "stall" or impact.roomy_pool))


def headline():
    found = open_bugs()
    full = sum(bool(each.impact and each.impact.full_size) for each in found)
    tried = sum("harm" in each.served for each in found)
    reached = sum(bool(harm_over_http(each.served)) for each in found)
    harms = [each.served["harm"] for each in found if is_material(each.served, each.impact)]
    kinds = ", ".join(f"{harm} {harms.count(harm)}" for harm in ("wrong output", "crash", "stall"))
    unmeasured = sum(not each.served for each in found)
    return (
        f"The fixtures hold {len(found)} bugs that are open in vLLM {NEWEST}, and {full} of them "
        f"show with blocks of a deployment's size.\nA real `vllm serve` and a plain HTTP client "
        f"can play the traces of {tried}, and the client suffered from {reached}.\nFor {len(harms)}"
        f" the harm is material: it comes at that size, and is no stall that a larger pool cures "
        f"({kinds})." + (f" Not measured yet: {unmeasured}." if unmeasured else "")
    )


def _link(bug):
    return f"[{bug.name}](../conformance/bugs/{bug.name}/bug.toml)"


def _releases(bug):
    ranges = [each for name in bug.fixes for each in shipped_fixtures()[name].expect.vllm]
    runs = (list(run) for has, run in groupby(VERSIONS, lambda v: in_range(v, ranges)) if has)
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)


def _over_http(served):
    if not served:
        return _NOT_MEASURED
    if "takes" in served:
        return f"takes {served['takes']}"
    if served["with_fix"]:
        return f"{served['with_fix']} with the fix too"
    return served["harm"] or "none seen"


def _row(each):
    bug, fixture, impact, served = each
    name = f"[{fixture}](../fixtures/{fixture}.toml)"
    if not impact:
        return [name, _NOT_MEASURED, _over_http(served), "", "", _releases(bug)]
    full_size, roomy_pool = (
        {True: "yes", False: "no", None: ""}[tried]
        for tried in (impact.full_size, impact.roomy_pool)
    )
    if impact.logprob_shift is not None:
        full_size += f", shift {impact.logprob_shift:g}"
    return [name, impact.harm, _over_http(served), full_size, roomy_pool, _releases(bug)]


def _described(each):
    bug = each.bug
    needs = ", ".join(f"`{need}`" for need in OPEN[each.fixture].expect.needs)
    patch = f"[Patch](../conformance/bugs/{bug.name}/{PATCH})"
    sentences = [
        bug.suffers,
        bug.at_fault,
        needs and f"Needs {needs}",
        bug.reports and f"Reports: {bug.reports}",
        bug.first_met_by and f"First met by {bug.first_met_by}",
        (FOLDER / bug.name / PATCH).exists() and patch,
    ]
    return f"- {_link(bug)}: {'. '.join(filter(None, sentences))}."


def report():
    found = open_bugs()
    material = [each for each in found if is_material(each.served, each.impact)]
    others = [each for each in found if each not in material]
    header = ["fixture", "its check says", "harm over HTTP", "full size", "roomy pool", "releases"]
    sections = ["# Findings", headline(), _METHOD]
    for title, some in (("Material harm to an HTTP client", material), ("Other open bugs", others)):
        measured = tables.table(header, map(_row, some))
        sections += [f"## {title}", measured, "\n".join(map(_described, some))]
    closed = [bug for bug in bugs().values() if OPEN.keys().isdisjoint(bug.fixes)]
    sections += [
        f"{_link(bug)} is not counted: {bug.documented}. Its fixture lets a search know it."
        for bug in bugs().values()
        if bug.documented and bug not in closed
    ]
    sections += [
        f"## Not shown by vLLM {NEWEST}",
        "The release after the last one listed passes or refuses the trace. Those up to 0.10.2 are "
        "bugs of the V0 engine, which vLLM then removed. Each link has the cause and the reports.",
        "\n".join(f"- {_link(bug)}: {_releases(bug)}" for bug in closed),
    ]
    return "\n\n".join(sections) + "\n"


def readme():
    return _HEADLINE.sub(headline(), README.read_text())


def main():
    REPORT.write_text(report())
    README.write_text(readme())


if __name__ == "__main__":
    main()
