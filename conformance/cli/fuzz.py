"""`vllm-conformance fuzz`: search for violations, and shrink each to a short trace."""

from argparse import Namespace
from dataclasses import replace

from conformance.campaign.fuzz import Campaign
from conformance.cli import FOUND
from conformance.cli.output import say
from conformance.cli.progress import progress_display
from conformance.cli.report import exit_status, show_outcome
from conformance.cli.search_flags import SearchFlags
from conformance.errors import EngineError
from conformance.printable import one_line


def run(options: Namespace) -> int:
    asked = SearchFlags(options, shrink_seconds=15.0 if options.baseline else 60.0)
    task = replace(
        asked.task, ends_at_first_failure=bool(options.baseline and not asked.has_budget)
    )
    extra_settings = asked.flags.extra_settings
    campaign = Campaign(task, options.out, options.strict, extra_settings, asked.is_repeatable)
    for note in campaign.notes:
        say(f"warning: {one_line(note)}")
    specs = asked.specs()
    try:
        with progress_display(task.seconds, task.transitions) as on_progress:
            outcome = campaign.run(specs, say, on_progress)
    except EngineError as error:
        # As in `report`, a new finding decides the exit code even if a shard failed.
        if not (campaign.outcome and campaign.outcome.fails):
            raise
        say(f"error: {error}")
        return FOUND
    finally:
        if (so_far := campaign.outcome) and (
            so_far.result.transitions or so_far.new or so_far.unjudged
        ):
            show_outcome(so_far, options)
    return exit_status(outcome)
