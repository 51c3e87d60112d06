"""A search finds no violation, other than those known for this release."""

import secrets
from collections.abc import Callable

import pytest

from conformance.campaign.confirm import confirm
from conformance.findings.results import Outcome, Status, now
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.releases.catalog import notes_on_age
from conformance.report import text, traces, wording
from conformance.run.model_choice import choose_model
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.suite.options import Options
from conformance.triage.baseline import Baseline
from conformance.triage.known import Known


def test_search(
    engine: SupervisedEngine,
    options: Options,
    known: Known,
    baseline: Baseline | None,
    shard: int,
    request: pytest.FixtureRequest,
    record_property: Callable[[str, object], None],
) -> None:
    seed = secrets.randbits(32) if options.seed is None else options.seed + shard
    model, _ = choose_model(engine.build, options.model)
    traces.prepare_folder(options.out)
    share = options.transitions / options.shards
    plan = Plan(model, options.seconds, seed, options.pinned, known=known, transitions=share)
    saver = traces.Saver(options.out)
    search = Search(engine, plan, lambda _: saver.save(outcome.new), baseline=baseline)
    result, release = search.result, options.release
    result.notes += notes_on_age(known.version)
    flags = wording.replay_flags(
        release and release.as_flag,
        result.backend,
        options.plugins,
        options.strict,
        assumed_version=options.assumed_version,
        renames=options.renames,
        baseline=options.baseline and options.baseline.as_flag,
    )
    outcome = Outcome(result, seed, now(), flags, options.strict)
    try:
        search.run()
    finally:
        saver.save(result.findings)
        saver.remove_longer()
    confirm(result, engine.target)

    report = text.describe_search(outcome, verbose=request.config.get_verbosity() > 0)
    for situation, times in result.reached.items():
        record_property(situation, times)
    is_excused = outcome.status is Status.INCONCLUSIVE and not options.strict
    if not (outcome.status is Status.PASSED or is_excused):
        pytest.fail(report, pytrace=False)
    print(report)
    if is_excused:
        advice = wording.lists(outcome)[wording.ADVICE]
        pytest.skip(f"{wording.verdict(outcome)}. {'; '.join(advice)}")
