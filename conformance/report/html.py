"""A run as one HTML page that needs no other file, no network and no script."""

import os
from functools import cache
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from conformance.check.invariants import INVARIANTS
from conformance.findings.results import Outcome
from conformance.printable import printable
from conformance.report import counters, growth, lanes, text, wording
from conformance.report.excerpts import excerpt, shorten
from conformance.trace.write import dumps

# Findings past this many get no timeline, trace or stack: their replay prints those.
MOST_IN_FULL = 40


def page(outcome: Outcome) -> str:
    new = wording.worst_first(outcome)
    return (
        _environment()
        .get_template("report.html")
        .render(
            outcome=outcome,
            result=outcome.result,
            verdict=wording.verdict(outcome),
            new=new,
            invariants=_invariants(outcome),
            most_in_full=MOST_IN_FULL,
            plot=growth.plot(outcome.result),
            files=growth.by_file(outcome.result),
        )
    )


def _invariants(outcome: Outcome) -> list[tuple[str, str, str]]:
    """Each invariant's name, its standing as a CSS class, and the same in words."""
    result, standings = outcome.result, []
    for name in dict.fromkeys([*INVARIANTS, *result.skipped]):
        new = [finding for finding in outcome.new if finding.signature.invariant == name]
        known = sum(finding.signature.invariant == name for finding in outcome.known)
        old = sum(finding.signature.invariant == name for finding in outcome.pre_existing)
        unjudged = sum(finding.signature.invariant == name for finding in outcome.unjudged)
        sorts = {"new": len(new), "unjudged": unjudged, "pre-existing": old, "known": known}
        counts = [f"{n} {sort}" for sort, n in sorts.items() if n]
        unchecked = []
        if name in result.skipped or not (result.transitions or counts):
            unchecked = [f"not checked, as {result.skipped.get(name, wording.NOTHING_RAN)}"]
        if any(finding.fails(outcome.strict) for finding in new):
            standings.append((name, "bad", ", ".join(counts + unchecked)))
        elif counts or unchecked:
            standing = "unchecked" if unchecked else "noted"
            standings.append((name, standing, ", ".join(counts + unchecked)))
        elif outcome.problem is not None:
            standings.append((name, "noted", "held until the run stopped"))
        else:
            standings.append((name, "good", "held"))
    return standings


def _link(trace: Path) -> str:
    """Traces lie beside the page, wherever the folder is copied to."""
    return f"./{quote(os.fsencode(trace.name))}"


def _printable(value: object) -> object:
    # Markup is a subclass of str, and is what our own macros return.
    return printable(value) if type(value) is str else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("conformance.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(counters=counters, wording=wording, text=text, chart_of=lanes.chart)
    environment.filters.update(
        excerpt=excerpt, shorten=shorten, toml=dumps, link=_link, thousands="{:,}".format
    )
    return environment
