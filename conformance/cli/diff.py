"""`vllm-conformance diff`: run the same traces on two builds, and show what differs."""

from argparse import Namespace
from dataclasses import replace

from conformance.campaign.diff import Diff
from conformance.cli import FOUND, NO_ENGINE
from conformance.cli.output import say, show
from conformance.cli.progress import progress_display
from conformance.cli.search_flags import SearchFlags
from conformance.errors import EngineError
from conformance.report import differences


def run(options: Namespace) -> int:
    asked = SearchFlags(options, shrink_seconds=15.0)
    task = replace(asked.task, compares=True, fixtures=())
    if given := tuple(map(asked.flags.one_trace, options.traces)):
        task = replace(task, earlier=given, only_replays=not asked.has_budget)
    diff = Diff(task, options.out)
    specs = asked.specs(most=len(given) if task.only_replays else None)
    try:
        with progress_display(task.seconds, task.transitions) as on_progress:
            diff.run(specs, say, on_progress)
    except EngineError as error:
        if not (diff.outcome and diff.outcome.result.differences):
            raise
        say(f"error: {error}")
    finally:
        if outcome := diff.outcome:
            show(differences.as_json(outcome) if options.json else differences.describe(outcome))
    assert outcome
    return {"alike": 0, "differs": FOUND, "incomplete": NO_ENGINE}[differences.verdict(outcome)]
