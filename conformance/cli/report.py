"""`vllm-conformance report`: show a campaign's latest run, and rewrite its reports."""

from argparse import Namespace

from conformance.campaign.folder import Folder
from conformance.cli import FOUND, NO_ENGINE
from conformance.cli.output import say, show
from conformance.findings.results import Outcome, Status
from conformance.report import formats, json_result, text


def run(options: Namespace) -> int:
    outcome = Folder(options.folder).latest()
    show_outcome(outcome, options.json)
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


def show_outcome(outcome: Outcome, as_json: bool) -> None:
    show(json_result.search_json(outcome) if as_json else text.describe_search(outcome))
