"""Each known bug reproduces on the releases that have it, and on no other."""

import warnings
from dataclasses import replace
from functools import cache

import pytest
from packaging.version import Version

from conformance.errors import BadInput, SettingsRefused, Unsupported
from conformance.findings.results import Replay
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.releases.catalog import VERSIONS
from conformance.report import text
from conformance.run.fronts import fronts_differ
from conformance.run.model_choice import choose_model
from conformance.run.replay import replay
from conformance.search.settings import first_settings
from conformance.suite.options import Options
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import ENGINE_FRONTS, Trace
from conformance.triage.baseline import Baseline
from conformance.triage.known import Known
from conformance.triage.replays import compare, judge
from conformance.versions import may_be_in_range, releases_near


def _engine_of(name: str) -> str:
    trace = shipped_fixtures()[name]
    return repr((trace.front, trace.model, sorted(trace.engine.items())))


# Sorted so that fixtures with the same settings are adjacent, and share an engine.
each_fixture = pytest.mark.parametrize("name", sorted(shipped_fixtures(), key=_engine_of))


@each_fixture
def test_fixture(
    engine: SupervisedEngine, options: Options, known: Known, baseline: Baseline | None, name: str
) -> None:
    trace, version = shipped_fixtures()[name], known.version
    assert trace.expect
    affected = may_be_in_range(version, trace.expect.vllm)
    if trace.front != "sync" and not affected:
        engine = _on_sim_if_gpu(engine)
    done = _replay_or_skip(engine, trace, version, baseline)
    others = [f for f in done.result.findings if not trace.expect.matches(f.follows or f.signature)]
    if failing := [finding for finding in others if finding.fails(options.strict)]:
        judge(engine, done, known, others)
    if baseline:
        compare(baseline, done, name)
    report = text.describe_replay(done)
    if any(finding.is_new for finding in failing):
        pytest.fail(report, pytrace=False)
    if done.altered and not done.reproduces:
        pytest.skip("; ".join(done.altered.values()))
    is_accepted = any(trace.expect.matches(signature) for signature in known.accepted)
    if done.reproduces and baseline and not is_accepted:
        if any(f.is_new for f in done.result.findings if trace.expect.matches(f.signature)):
            pytest.fail(f"the baseline lacks this bug.\n\n{report}", pytrace=False)
        pytest.xfail(f"pre-existing: {trace.title}")
    if done.reproduces and (affected or is_accepted):
        pytest.xfail(f"known in vLLM {version}: {trace.title}")
    if done.reproduces:
        pytest.fail(f"vLLM {version} was not known to have this bug.\n\n{report}", pytrace=False)
    if done.result.fixed:
        warnings.warn(f"{name} is fixed: it shows on the baseline, and not here", stacklevel=1)
    if baseline or not affected or trace.expect.lack_on(engine.build.backend):
        return
    release, *later = releases_near(version)
    if later or engine.target.tree or Version(release) > Version(VERSIONS[-1]):
        warnings.warn(f"{name} no longer reproduces on vLLM {version}", stacklevel=1)
    else:
        pytest.fail(f"vLLM {version} has this bug, but it did not show.\n\n{report}", pytrace=False)


@each_fixture
def test_fronts_agree(
    engine: SupervisedEngine, known: Known, baseline: Baseline | None, name: str
) -> None:
    """The same trace delivers the same finished IDs, and leaves the same slots, on both fronts."""
    trace, engine = shipped_fixtures()[name], _on_sim_if_gpu(engine)
    on_async, on_sync = (
        _replay_or_skip(engine, replace(trace, front=front), known.version)
        for front in reversed(ENGINE_FRONTS)
    )
    if not (difference := fronts_differ(on_sync, on_async)):
        return
    for done in (on_sync, on_async):
        judge(engine, done, known, done.result.findings)
    sync, other = ({f.known_as for f in done.result.findings} for done in (on_sync, on_async))
    if (one_sided := sync ^ other) and None not in one_sided:
        pytest.xfail(f"the fronts disagree, as is known ({min(map(str, one_sided))}): {difference}")
    if baseline and baseline.fronts_differ(trace):
        pytest.xfail(f"the fronts disagree, as on the baseline: {difference}")
    pytest.fail(f"the fronts disagree: {difference}", pytrace=False)


def _on_sim_if_gpu(engine: SupervisedEngine) -> SupervisedEngine:
    """An async front costs a process and does not depend on kernels, so `sim` replaces `gpu`."""
    return engine.rehearsal() or engine


def _replay_or_skip(
    engine: SupervisedEngine, trace: Trace, version: str, baseline: Baseline | None = None
) -> Replay:
    """A fixture runs on its own preset, since its block counts fit that preset's cache groups."""
    affected = trace.expect and may_be_in_range(version, trace.expect.vllm)
    if not affected and (lacking := sorted(set(trace.engine) - engine.build.settings)):
        pytest.skip(f"this vLLM lacks {', '.join(lacking)}")
    try:
        choose_model(engine.build, None, trace.model)
    except BadInput as lack:
        pytest.skip(str(lack))
    try:
        return replay(engine, trace)
    except Unsupported as lack:
        # Skip only if the engine starts with plain settings.
        _require_start(engine, trace.model)
        pytest.skip(str(lack))
    except SettingsRefused as refusal:
        if baseline and (found := baseline.finding_of(refusal, trace)):
            pytest.fail(found.violation.message, pytrace=False)
        _require_start(engine, trace.model)
        pytest.skip(f"this engine refuses the fixture's settings: {refusal}")


@cache
def _require_start(engine: SupervisedEngine, model: str | None) -> None:
    replay(engine, Trace((), first_settings(engine.build), model))
