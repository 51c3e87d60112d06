"""`vllm-conformance report`: show a campaign's latest run, and rewrite its reports."""

from argparse import Namespace
from functools import partial

from conformance.campaign.folder import Folder
from conformance.cli import FOUND, NO_ENGINE
from conformance.cli.output import say, show
from conformance.findings.results import Finding, Outcome, Status
from conformance.report import annotations, formats, json_result, text


def run(options: Namespace) -> int:
    outcome = Folder(options.folder).latest()
    show_outcome(outcome, options)
    try:
        formats.write_all(outcome, options.folder)
    except OSError as error:
        say(f"warning: the reports in {options.folder} were not rewritten: {error.strerror}")
    return exit_status(outcome)


def exit_status(outcome: Outcome) -> int:
    if outcome.fails:
        return FOUND
    is_excused = outcome.status is Status.INCONCLUSIVE and not outcome.strict
    return 0 if outcome.status is Status.PASSED or is_excused else NO_ENGINE


def show_outcome(outcome: Outcome, options: Namespace) -> None:
    as_text = partial(text.describe_search, verbose=options.verbose)
    show((json_result.search_json if options.json else as_text)(outcome))
    annotate(outcome.new, outcome.strict)


def annotate(findings: list[Finding], strict: bool) -> None:
    """On standard error, which GitHub reads too, so that JSON stays alone."""
    for line in annotations.for_github(findings, strict):
        say(line)
