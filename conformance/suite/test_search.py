"""Generated orders of events violate no invariant, but in ways already known for this release."""

import secrets
from collections.abc import Callable

import pytest

from conformance.campaign.fuzz import Campaign
from conformance.engines.supervised import SupervisedEngine
from conformance.findings import Signature
from conformance.machines.search import Plan
from conformance.replay import choose_model
from conformance.report import text, traces
from conformance.suite.options import Options


def test_search(
    engine: SupervisedEngine,
    options: Options,
    known: dict[Signature, str],
    shard: int,
    record_property: Callable[[str, object], None],
) -> None:
    seed = secrets.randbits(32) if options.seed is None else options.seed + shard
    model, _ = choose_model(engine.build, options.model)
    traces.prepare_folder(options.out)
    plan = Plan(model, options.seconds, seed, options.pinned, known=known)
    result = Campaign(engine, plan, options.out).run()

    flags = ["--vllm", options.release.version] if options.release else []
    report = text.describe_search(result, seed, [*flags, "--backend", result.backend])
    for situation, times in result.reached.items():
        record_property(situation, times)
    if any(f.fails(options.strict) and not f.known_as for f in result.findings):
        pytest.fail(report, pytrace=False)
    print(report)
