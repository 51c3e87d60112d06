"""A run as JUnit XML: a test case for each finding, and for each invariant that has none.

A case is named by its signature, so that a CI server follows it from one night to the next.
"""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from conformance.check.invariants import INVARIANTS
from conformance.check.violations import Signature
from conformance.findings.results import Finding, Outcome, Status
from conformance.printable import printable
from conformance.report import text, wording
from conformance.report.excerpts import excerpt, shorten

_SUITE = "vllm-conformance"
_MOST_LINES = 200
_MOST_IN_ATTRIBUTE = 1000


def xml(outcome: Outcome) -> str:
    result = outcome.result
    cases = list(_cases(outcome))
    totals = {"tests": str(len(cases)), "time": f"{result.seconds:.3f}"}
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        totals[total] = str(sum(case.find(tag) is not None for case in cases))

    root = Element("testsuites", name=_SUITE)
    # The schema's timestamps have no time zone.
    timestamp = outcome.started.removesuffix("Z")
    suite = SubElement(root, "testsuite", totals, name=_SUITE, timestamp=timestamp)
    properties = SubElement(suite, "properties")
    for name, value in {
        "verdict": outcome.status.lower(),
        "vllm": result.vllm,
        "backend": result.backend,
        "model": result.model,
        "seed": outcome.seed,
        "workers": outcome.workers,
        "transitions": result.transitions,
        **{f"reached: {situation}": times for situation, times in sorted(result.reached.items())},
    }.items():
        SubElement(properties, "property", name=name, value=str(value))
    suite.extend(cases)
    SubElement(suite, "system-out").text = "\n".join(
        [
            str(wording.verdict(outcome)),
            text.run_line(outcome),
            *wording.remarks(result),
            *(
                f"{title}: {line}"
                for title, lines in wording.lists(outcome).items()
                for line in lines
            ),
            *([f"{wording.GONE}:"] if outcome.gone else []),
            *(f"  {wording.gone_line(finding)}" for finding in outcome.gone),
        ]
    )
    _make_printable(root)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _cases(outcome: Outcome) -> Iterator[Element]:
    result, verdict = outcome.result, wording.verdict(outcome)
    if verdict.status is Status.INCOMPLETE:
        problem = outcome.problem or verdict.reason
        yield _case("run", "goes to its end", "error", problem, excerpt(problem, _MOST_LINES))
    elif verdict.status is Status.INCONCLUSIVE:
        tag, advice = (
            "error" if outcome.strict else "skipped",
            wording.lists(outcome)[wording.ADVICE],
        )
        yield _case("run", "reaches every core situation", tag, str(verdict), "\n".join(advice))
    not_new = [*outcome.unjudged, *outcome.pre_existing, *outcome.known]
    for finding in [*wording.worst_first(outcome), *not_new]:
        yield _finding_case(finding, outcome)
    violated = {finding.signature.invariant for finding in result.theirs}
    for invariant in dict.fromkeys([*INVARIANTS, *result.skipped]):
        if invariant in result.skipped or not result.transitions:
            why = result.skipped.get(invariant, wording.NOTHING_RAN)
            yield _case(invariant, "holds", "skipped", f"Not checked, as {why}")
        elif invariant not in violated:
            yield _case(invariant, "holds")
    for entry in outcome.quiet_entries:
        name = wording.signature_line(entry.signature)
        message = f"{wording.QUIET}: {wording.quiet_line(entry)}"
        yield _case("known-findings-file", name, "skipped", message)


def _finding_case(finding: Finding, outcome: Outcome) -> Element:
    body = excerpt(text.describe_finding(finding, outcome.result, None), _MOST_LINES)
    if finding.path:
        body += f"\n\nReplay: {wording.replay_command(finding.path, outcome.replay_flags)}"
    names = _names(finding.signature)
    if finding.known_as:
        return _case(*names, "skipped", f"Known: {finding.known_as}", body)
    if finding.is_unjudged:
        return _case(*names, "skipped", "Unjudged: no replay has told whether it is new", body)
    if not finding.is_new:
        return _case(*names, "skipped", "Pre-existing: the baseline has it too", body)
    if finding.fails(outcome.strict):
        return _case(*names, "failure", text.headline(finding), body)
    # JUnit has no warnings.
    case = _case(*names)
    SubElement(case, "system-out").text = body
    return case


def _names(signature: Signature) -> tuple[str, str]:
    return signature.invariant, f"{signature.kind}; {signature.cause}"


def _case(group: str, name: str, tag: str = "", message: str = "", body: str = "") -> Element:
    case = Element("testcase", classname=f"{_SUITE}.{group}", name=name)
    if tag:
        SubElement(case, tag, message=shorten(message, _MOST_IN_ATTRIBUTE)).text = body
    return case


def _make_printable(root: Element) -> None:
    """ElementTree writes control characters and lone surrogates, which no XML parser reads."""
    for element in root.iter():
        element.text = element.text and printable(element.text)
        element.attrib = {name: printable(value) for name, value in element.items()}
