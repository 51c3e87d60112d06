"""`vllm-conformance fuzz`."""

import secrets
from argparse import Namespace
from tempfile import TemporaryDirectory

from hypothesis.configuration import set_hypothesis_home_dir

from conformance.campaign.fuzz import Campaign
from conformance.cli import FOUND
from conformance.cli.flags import EngineFlags, parsed
from conformance.cli.output import say, show
from conformance.cli.progress import progress_display
from conformance.engines.settings import refuse_unobservable
from conformance.machines.search import Plan
from conformance.releases import choice
from conformance.replay import choose_model
from conformance.report import json_result, text, traces
from conformance.trace import values
from conformance.trace.model import FRONTS
from conformance.trace.settings import parse_assignments


def run(options: Namespace) -> int:
    flags = EngineFlags(options)
    with values.at("--time"):
        seconds = values.seconds(options.time)
    with values.at("--shrink-time"):
        shrink_seconds = values.seconds(options.shrink_time)
    with values.at("--engine"):
        pinned = parse_assignments(options.engine, flags.extra_settings)
    with values.at("--seed"):
        seed = secrets.randbits(32) if options.seed is None else values.whole(options.seed, 0)
    front = parsed("--front", options.front, lambda given: values.choice(given, "front", FRONTS))
    release = choice.choose_release(flags.vllm, flags.model)
    refuse_unobservable(pinned)
    traces.prepare_folder(options.out)

    with TemporaryDirectory() as scratch, flags.engine(release) as engine:
        # Hypothesis would leave a folder of its own in the user's.
        set_hypothesis_home_dir(scratch)
        model, _ = choose_model(engine.build, flags.model)
        known = {} if options.no_known else flags.known(engine)
        plan = Plan(model, seconds, seed, pinned, front, known, shrink_seconds)
        say(f"Searching {model} for {seconds:g} s with seed {seed}")
        replay_flags = ["--vllm", release.version] if release else []
        replay_flags += ["--backend", engine.build.backend]
        campaign = None
        try:
            with progress_display(seconds) as on_progress:
                campaign = Campaign(engine, plan, options.out, on_progress)
                campaign.run()
        finally:
            if campaign and (result := campaign.result).transitions:
                show(
                    json_result.search_json(result, seed)
                    if options.json
                    else text.describe_search(result, seed, replay_flags)
                )
    new = [finding for finding in campaign.result.findings if not finding.known_as]
    return FOUND if any(finding.fails(options.strict) for finding in new) else 0
