"""Generated orders of events violate no invariant, but in ways already known for this release."""

import secrets
from collections.abc import Callable

import pytest

from conformance.campaign.confirm import confirm
from conformance.engines.supervised import SupervisedEngine
from conformance.findings import Outcome, Signature, now
from conformance.machines.search import Plan, Search
from conformance.model_choice import choose_model
from conformance.report import text, traces
from conformance.report.wording import replay_flags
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
    saver = traces.Saver(options.out)
    search = Search(engine, plan, lambda _: saver.save(outcome.new))
    result, release = search.result, options.release
    flags = replay_flags(
        release.version if release else None, result.backend, options.plugins, options.strict
    )
    outcome = Outcome(result, seed, now(), flags, options.strict)
    try:
        search.run()
    finally:
        saver.save(result.findings)
        saver.remove_longer()
    confirm(result, engine.target)

    report = text.describe_search(outcome)
    for situation, times in result.reached.items():
        record_property(situation, times)
    if outcome.fails:
        pytest.fail(report, pytrace=False)
    print(report)
