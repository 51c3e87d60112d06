"""Each known bug reproduces on the releases that have it, and on no other."""

import warnings
from dataclasses import replace
from functools import cache

import pytest
from packaging.version import Version

from conformance.engines import SettingsRefused, Unsupported
from conformance.engines.supervised import SupervisedEngine
from conformance.findings import Replay, Signature, in_range
from conformance.fronts import fronts_differ
from conformance.known import known_for
from conformance.machines.settings import first_settings
from conformance.releases.catalog import VERSIONS
from conformance.replay import replay
from conformance.report import text
from conformance.suite.options import Options
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import FRONTS, Trace

each_fixture = pytest.mark.parametrize("name", shipped_fixtures())


@each_fixture
def test_fixture(
    engine: SupervisedEngine, options: Options, version: str, known: dict[Signature, str], name: str
) -> None:
    trace = shipped_fixtures()[name]
    assert trace.expect
    affected = in_range(version, trace.expect.vllm)
    done = _replay_or_skip(engine, trace, version, known)
    report = text.describe_replay(done)
    others = [
        f for f in done.result.findings if not (f.follows or f.signature).matches(trace.expect)
    ]
    if any(finding.fails(options.strict) and not finding.known_as for finding in others):
        pytest.fail(report, pytrace=False)
    if done.altered and not done.reproduces:
        pytest.skip("; ".join(done.altered.values()))
    accepted = known_for(version, options.known, uses_fixtures=False)
    is_accepted = any(signature.matches(trace.expect) for signature in accepted)
    if done.reproduces and (affected or is_accepted):
        pytest.xfail(f"known in vLLM {version}: {trace.title}")
    if done.reproduces:
        pytest.fail(f"vLLM {version} was not known to have this bug.\n\n{report}", pytrace=False)
    if trace.expect.lack_on(engine.build.backend):
        return
    if affected and Version(Version(version).public) > Version(VERSIONS[-1]):
        warnings.warn(f"{name} no longer reproduces on vLLM {version}", stacklevel=1)
    elif affected:
        pytest.fail(f"vLLM {version} has this bug, but it did not show.\n\n{report}", pytrace=False)


@each_fixture
def test_fronts_agree(
    engine: SupervisedEngine, version: str, known: dict[Signature, str], name: str
) -> None:
    """The same trace delivers the same finished IDs, and leaves the same slots, on both fronts."""
    trace = shipped_fixtures()[name]
    on_async, on_sync = (
        _replay_or_skip(engine, replace(trace, front=front), version, known)
        for front in reversed(FRONTS)
    )
    if difference := fronts_differ(on_sync, on_async):
        sync, other = ({f.known_as for f in done.result.findings} for done in (on_sync, on_async))
        if (one_sided := sync ^ other) and None not in one_sided:
            pytest.xfail(
                f"the fronts disagree, as is known ({min(map(str, one_sided))}): {difference}"
            )
        pytest.fail(f"the fronts disagree: {difference}", pytrace=False)


def _replay_or_skip(
    engine: SupervisedEngine, trace: Trace, version: str, known: dict[Signature, str]
) -> Replay:
    """A fixture runs on its own preset, for whose cache groups its block counts were made."""
    affected = trace.expect and in_range(version, trace.expect.vllm)
    if not affected and (lacking := sorted(set(trace.engine) - engine.build.settings)):
        pytest.skip(f"this vLLM lacks {', '.join(lacking)}")
    try:
        return replay(engine, trace, known=known)
    except Unsupported as lack:
        pytest.skip(str(lack))
    except SettingsRefused as refusal:
        # The fixture's settings are to blame only if the engine starts without them.
        _require_start(engine, trace.model)
        pytest.skip(f"this engine refuses the fixture's settings: {refusal}")


@cache
def _require_start(engine: SupervisedEngine, model: str | None) -> None:
    replay(engine, Trace((), first_settings(engine.build), model))
