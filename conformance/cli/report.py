"""`vllm-conformance report`."""

from argparse import Namespace

from conformance.campaign.folder import Folder
from conformance.cli import FOUND, NO_ENGINE
from conformance.cli.output import say, show
from conformance.findings import Outcome
from conformance.report import formats, json_result, text


def run(options: Namespace) -> int:
    outcome = Folder(options.folder).latest()
    show_outcome(outcome, options.json)
    try:
        formats.write_all(outcome, options.folder)
    except OSError as error:
        say(f"warning: the reports in {options.folder} were not rewritten: {error.strerror}")
    return FOUND if outcome.fails else NO_ENGINE if outcome.problem else 0


def show_outcome(outcome: Outcome, as_json: bool) -> None:
    show(json_result.search_json(outcome) if as_json else text.describe_search(outcome))
