"""Which of the bugs that are open in a release a deployment can meet.

"No" goes by what a bug takes, which its fixture says. "Yes" is a replay that shows the bug with the
deployment's features, on its kinds of cache. Anything else is "unknown", and so is a "no" that
rests on what could not be read.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from random import Random
from typing import Literal, NamedTuple

from conformance.bugs.records import bugs
from conformance.check.caches import blocks_for_one
from conformance.check.violations import Signature
from conformance.deployment import fitting
from conformance.deployment.mutation import Mutator
from conformance.deployment.resolve import Deployment
from conformance.drive.served import AMOUNTS, FEATURES
from conformance.findings.impact import Impact
from conformance.observation.profile import SCRIPTED_CONNECTOR
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.releases.catalog import VERSIONS
from conformance.run.remote import RemoteRun
from conformance.run.replay import CANNOT_RUN, start_for
from conformance.search import moves
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Expect, Settings, Trace, connector_in
from conformance.trace.ops import OPS
from conformance.triage.evidence import Judge
from conformance.triage.impact import impact_of_fixture
from conformance.triage.known import known_for
from conformance.triage.needs import CONNECTOR, PRESSURE
from conformance.versions import in_range, releases_near

_POOL = "num_gpu_blocks_override"
_ROOM, _MUTANTS = 64, 30
_OPPOSITES = {"true": "false", "false": "true", "priority": "fcfs", "recompute": "fail"}


class Answer(NamedTuple):
    name: str
    affected: Literal["yes", "no", "unknown"]
    reason: str
    title: str
    avoid: tuple[str, ...]  # any one of these changes
    impact: Impact | None
    source: str | None
    fixed_in: str | None  # the first later release on which none of its fixtures shows


def answer_for(
    deployment: Deployment, version: str, engine_for: Callable[[str], SupervisedEngine], bug: str
) -> Answer:
    """`engine_for` gives the engine of a backend."""
    traces = open_bugs(version)[bug]
    lacks = [_lacking(deployment, trace) for trace in traces]
    candidates = [trace for trace, lack in zip(traces, lacks, strict=True) if not lack]
    answer = unknown(version, bug, "")._replace(affected="no")
    if not candidates:
        return _without_replay(deployment, answer, traces, lacks)
    answer = answer._replace(avoid=tuple(_ways_round(candidates[0])))
    if any(shows(deployment, version, engine_for, bug, trace) for trace in candidates):
        reason = f"a replay on {deployment.preset} shows it with this configuration's features"
        return answer._replace(affected="yes", reason=reason)
    reason = "this configuration has all that it is known to take, but no replay showed it"
    return answer._replace(affected="unknown", reason=reason)


def unknown(version: str, bug: str, reason: str) -> Answer:
    main = shipped_fixtures()[bug]
    later = (each for each in VERSIONS if in_range(each, [f">{releases_near(version)[0]}"]))
    fixed_in = next((each for each in later if bug not in open_bugs(each)), None)
    about = main.title or bug, (), impact_of_fixture(bug), main.source, fixed_in
    return Answer(bug, "unknown", reason, *about)


def _without_replay(
    deployment: Deployment, answer: Answer, traces: list[Trace], lacks: list[list[str]]
) -> Answer:
    """`lacks` has what each of the bug's fixtures takes in vain."""
    sure = [[need for need in lack if not _doubt(deployment, need)] for lack in lacks]
    if all(sure):
        fewest: list[str] = min(sure, key=len)
        return answer._replace(reason=f"it takes {' and '.join(fewest)}")
    doubtful = sure.index([])
    lack, avoid = lacks[doubtful], tuple(_ways_round(traces[doubtful]))
    doubts = " and ".join(dict.fromkeys(_doubt(deployment, need) for need in lack))
    reason = f"it takes {' and '.join(lack)}, which was not seen, but {doubts}"
    return answer._replace(affected="unknown", reason=reason, avoid=avoid)


def _doubt(deployment: Deployment, need: str) -> str:
    for about, reason in deployment.doubts:
        if any(fnmatchcase(each, pattern) for each in need.split(" or ") for pattern in about):
            return reason
    return ""


def worst_first(answer: Answer) -> tuple[object, ...]:
    rank = answer.impact.rank if answer.impact else (True,)
    return ("yes", "unknown", "no").index(answer.affected), rank, answer.name


@cache
def open_bugs(version: str) -> dict[str, list[Trace]]:
    found: dict[str, list[Trace]] = {}
    for bug in bugs().values():
        for trace in (shipped_fixtures()[name] for name in sorted(bug.fixes)):
            if trace.expect and in_range(version, trace.expect.vllm):
                found.setdefault(bug.name, []).append(trace)
    # Those that show on `sim` are quicker to try.
    return {name: sorted(traces, key=_backend_for, reverse=True) for name, traces in found.items()}


def _backend_for(trace: Trace) -> str:
    expect = trace.expect or Expect()
    return "cpu" if expect.lack_on("sim") or expect.invariant == "output-isolation" else "sim"


def _settings_taken(trace: Trace) -> list[str]:
    """Its other needs are up to the clients and the load."""
    assert trace.expect
    up_to_others = (*OPS, PRESSURE, "async front", "http front")
    return [need for need in trace.expect.needs if need.partition(".")[0] not in up_to_others]


def _lacking(deployment: Deployment, trace: Trace) -> list[str]:
    assert trace.expect
    lacking = [
        "a connector" if need == CONNECTOR else need
        for need in (*_settings_taken(trace), *trace.expect.takes)
        if deployment.traits.isdisjoint(need.split(" or "))
    ]
    if "add.images" in trace.expect.needs and not deployment.sees_images:
        lacking.append("a model that sees images")
    generates = (
        "add.resumable" in trace.expect.needs or trace.expect.invariant == "response-contract"
    )
    if generates and deployment.profile.pools:
        lacking.append("a model that generates")
    return lacking


def _ways_round(trace: Trace) -> Iterator[str]:
    assert trace.expect
    for need in (*_settings_taken(trace), *trace.expect.takes):
        name, _, value = need.partition("=")
        if value in _OPPOSITES:
            yield f"set {name}={_OPPOSITES[value]}"
        elif name in FEATURES or need in _settings_taken(trace):
            yield f"do without {'a connector' if need == CONNECTOR else need}"
    if "NixlPushConnector" in trace.expect.takes and "Mamba alone" not in trace.expect.takes:
        yield "pull, with NixlConnector"
    if PRESSURE in trace.expect.needs:
        yield "keep the KV cache from filling"
    if "add.resumable" in trace.expect.needs:
        yield "take no streamed input"
    if {"pause", "reset_prefix_cache"}.intersection(trace.expect.needs):
        yield "neither pause nor reset the cache while requests are live"


def shows(
    deployment: Deployment,
    version: str,
    engine_for: Callable[[str], SupervisedEngine],
    bug: str,
    fixture: Trace,
) -> bool:
    engine = engine_for(_backend_for(fixture))
    judge = Judge(engine, known_for(version))
    with engine.throwaway():
        for signature, trace in _sightings(engine, deployment, fixture):
            # Another bug may have the same signature.
            name = judge.rule(signature, trace, tries_needs=False).known_as
            engine.fix(())
            if name in bugs()[bug].fixes:
                return True
    return False


def _sightings(
    engine: SupervisedEngine, deployment: Deployment, fixture: Trace
) -> Iterator[tuple[Signature, Trace]]:
    """The fixture's own operations, and then a few that are like them."""
    expect = fixture.expect or Expect()
    random = Random(0)
    for trace in _variants(engine, deployment.preset, _features_for(deployment, fixture), fixture):
        with suppress(*CANNOT_RUN):
            start_for(engine, trace)
            mutator = Mutator(random, engine.profile, lambda: fixture.ops)
            mutants = _MUTANTS if engine.build.backend == "sim" else _MUTANTS // 10
            for ops in (fixture.ops, *(mutator.mutated(fixture.ops) for _ in range(mutants))):
                start_for(engine, trace)
                run = RemoteRun(engine)
                run.queue(partial(moves.play, fitting.play, (ops,)))
                run.drain({expect.invariant or ""})
                for signature, seen in run.sightings.items():
                    if signature[:2] == (expect.invariant, expect.kind):
                        yield signature, replace(trace, ops=seen.ops)


def _features_for(deployment: Deployment, fixture: Trace) -> Settings:
    """Of several connectors, with the one that is most like the fixture's."""
    offloads = "kv_offloading_size" in fixture.engine
    choices = deployment.features_by_connector
    return max(choices, key=lambda features: ("kv_offloading_size" in features) == offloads)


def _variants(
    engine: SupervisedEngine, preset: str, features: Settings, fixture: Trace
) -> Iterator[Trace]:
    assert fixture.expect
    own = fixture.engine
    sizes = {name: value for name, value in own.items() if name not in FEATURES}
    # How large a feature is set is part of the fixture's arithmetic.
    settings = sizes | features | {n: own[n] for n in AMOUNTS.keys() & own.keys() & features.keys()}
    if connector_in(own) not in (None, SCRIPTED_CONNECTOR):
        # The fixture takes that connector, so the deployment has it.
        settings["kv_transfer_config"] = own["kv_transfer_config"]
    if not features["enable_chunked_prefill"]:
        settings.pop("max_num_batched_tokens", None)
    trace = Trace(fixture.ops, settings, preset, fixture.front)
    if not isinstance(blocks := own.get(_POOL), int):
        yield trace
        return
    pools = [blocks + _ROOM]
    if PRESSURE in fixture.expect.needs:
        # Other features and cache groups take other blocks, so the tightest pools are tried too.
        with suppress(*CANNOT_RUN):
            start_for(engine, replace(trace, engine=settings | {_POOL: blocks + _ROOM}))
            least = 1 + blocks_for_one(engine.profile)
            pools = [max(blocks, least), least, least + 1, least + 2, least + least // 2]
    yield from (replace(trace, engine=settings | {_POOL: each}) for each in dict.fromkeys(pools))
