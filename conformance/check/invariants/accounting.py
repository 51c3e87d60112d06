"""vLLM's statistics, metrics and cache events agree with the ledger.

Each time that the scheduler counts, its running and waiting requests are the live ones, and its
usage is the share of blocks that are held. Its totals are the ledger's: preemptions, the lookups in
the prefix cache with their tokens and hits, and the drafts that were accepted. The front end counts
each request that ran to its end once, with its own reason, lengths and preemptions, and with no
time below zero. The parts of its prompts add up. Prometheus has the sums of what it was given,
and on the http front so has `/metrics`. There `/load` is zero whenever no request is being handled.

A router that follows the cache events has the keys that the prefix cache has. No key is removed
that was not stored, on the device or by a connector, and a key always stands for the same block.

A wrong count leaves the engine sound, so the run goes on, and no later error is put down to it.

Not checked: before 0.32.0. Lookups with a connector, a session, prompt logprobs or pooling by
token, except that none hits more than it asked for or is counted without an admission. Requests
that were aborted or failed, and histograms. Whether a connector's events match what it holds.
"""

from collections import Counter
from collections.abc import Iterator

from conformance.check.accounts import Accounts
from conformance.check.ledger import Ledger
from conformance.check.registry import after_drain, on_snapshot
from conformance.check.requests import Call
from conformance.check.transition import Drained, Gauges
from conformance.check.violations import Signature, Violation
from conformance.observation.events import FinishedStats, Metrics
from conformance.observation.profile import Feature, Profile
from conformance.observation.snapshot import Snapshot

_ANSWERED = ("length", "stop")


def _counts(profile: Profile) -> bool:
    return Feature.STATISTICS in profile.features


def _wrong(
    kind: str, what: str, theirs: object, ours: object, call: Call | None = None
) -> Violation:
    of = f' of "{call.label}"' if call else ""
    return Violation(
        Signature("accounting", kind, what),
        f"{what}{of}: vLLM says {theirs}, and it is {ours}",
    )


@on_snapshot(order=130, where=lambda profile: Feature.ROUTING in profile.features)
def check_events(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    for kind, cause in ledger.last.misrouted:
        yield Violation(Signature("accounting", kind, cause), f"cache events: {cause}")


@on_snapshot(order=130, where=lambda profile: Feature.HTTP in profile.features)
def check_load(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    if load := ledger.last.load:
        yield _wrong("wrong-gauge", f"/load: too {'high' if load > 0 else 'low'} at rest", load, 0)


@on_snapshot(order=130, where=_counts)
def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    last, accounts = ledger.last, ledger.accounts
    assert accounts
    for gauges in last.gauges:
        yield from _check_gauges(ledger.profile, gauges)
    for logged in last.logged:
        if logged.prompt != logged.prompt_by_source:
            yield _wrong(
                "wrong-count", "prompt tokens by source", logged.prompt_by_source, logged.prompt
            )
        for finished in logged.finished:
            if call := ledger.latest_call.get(finished.id):
                yield from _check_finished(call, finished)
    # The counts of a step reach the front end with its outputs.
    if last.metrics and not ledger.holds_outputs:
        yield from _check_metrics(accounts, last.metrics)


def _check_gauges(profile: Profile, gauges: Gauges) -> Iterator[Violation]:
    counted, live, running, held = gauges
    if counted.running + counted.waiting != live:
        yield _wrong("wrong-gauge", "live requests", counted.running + counted.waiting, live)
    elif running not in (None, counted.running):
        yield _wrong("wrong-gauge", "running requests", counted.running, running)
    if not 0 <= counted.fetching <= live:
        yield _wrong("wrong-gauge", "requests that fetch", counted.fetching, f"at most {live}")
    if (blocks := round(counted.usage * (profile.blocks - 1))) != held:
        yield _wrong("wrong-gauge", "blocks in use", blocks, held)


def _check_finished(call: Call, stats: FinishedStats) -> Iterator[Violation]:
    facts = call.facts
    if stats.reason not in _ANSWERED:
        return
    if stats.least_seconds < 0:
        yield _wrong("wrong-request", "the time in a phase", "less than none", "some", call)
    if facts.resumable:
        return
    if stats.prompt != facts.prompt:
        yield _wrong("wrong-request", "prompt tokens", stats.prompt, facts.prompt, call)
    output = call.outputs.get(0)
    if facts.n > 1 or not (output and output.reason in _ANSWERED):
        return
    if stats.reason != output.reason:
        yield _wrong("wrong-request", "the reason", stats.reason, output.reason, call)
    # Tokens past a stop string were generated, though nobody gets them.
    tokens = len(output.tokens)
    if stats.generated < tokens or (stats.generated > tokens and not facts.stops_on_string):
        yield _wrong("wrong-request", "generated tokens", stats.generated, tokens, call)
    if stats.preemptions > (preemptions := call.requests[0].preemptions):
        yield _wrong("wrong-request", "preemptions", stats.preemptions, preemptions, call)


def _check_metrics(accounts: Accounts, metrics: Metrics) -> Iterator[Violation]:
    for name, given in {
        "vllm:prompt_tokens": accounts.prompt,
        "vllm:generation_tokens": accounts.generated,
        "vllm:request_success": accounts.finished.total(),
        "vllm:prefix_cache_queries": accounts.new.tokens,
        "vllm:prefix_cache_hits": accounts.new.hits,
        "vllm:external_prefix_cache_queries": accounts.remote.tokens,
        "vllm:external_prefix_cache_hits": accounts.remote.hits,
        "vllm:spec_decode_num_draft_tokens": accounts.drafts,
        "vllm:spec_decode_num_accepted_tokens": accounts.accepted,
    }.items():
        if (shown := metrics.values.get(name, 0)) != given:
            yield _wrong("wrong-metric", name, f"{shown:g}", given)


@after_drain(where=_counts)
def check_totals(ledger: Ledger, drained: Drained) -> Iterator[Violation]:
    accounts = ledger.accounts
    assert accounts
    for what, theirs, least, most in _totals(ledger, accounts):
        if not least <= theirs <= most:
            yield _wrong(
                "wrong-count", what, theirs, least if least == most else f"{least} to {most}"
            )


def _totals(ledger: Ledger, accounts: Accounts) -> Iterator[tuple[str, int, int, int]]:
    """Each with the least and the most that it may be."""
    if accounts.counts_preemptions:
        yield "preemptions", accounts.preemptions, accounts.preempted, accounts.preempted
    yield "accepted drafts", accounts.accepted, accounts.surely_accepted, accounts.perhaps_accepted
    yield "drafts", accounts.drafts, accounts.accepted, accounts.most_drafts
    for who, theirs, ours in (
        ("new requests", accounts.new, accounts.first_lookups),
        ("preempted requests", accounts.resumed, accounts.later_lookups),
    ):
        if accounts.knows_lookups and not ledger.profile.connector:
            for field, own, right in zip(theirs._fields, theirs, ours, strict=True):
                yield f"lookups of {who}: {field}", own, right, right
        yield f"lookups of {who}: hits", theirs.hits, 0, theirs.tokens
    yield "a connector's lookups: hits", accounts.remote.hits, 0, accounts.remote.tokens
    yield "lookups", accounts.new.requests + accounts.resumed.requests, 0, accounts.admissions
    if ledger.forgotten:
        return
    answered = [
        (call, output)
        for call in ledger.calls
        for output in call.outputs.values()
        if output.reason in _ANSWERED and not call.facts.resumable
    ]
    tokens = sum(len(output.tokens) for _, output in answered)
    yield "generated tokens", accounts.generated, tokens, accounts.sampled
    least = sum(call.inputs[0] for call, _ in answered)
    if not any(call.facts.resumable for call in ledger.calls):
        yield (
            "prompt tokens",
            accounts.prompt,
            least,
            sum(c.facts.prompt * c.facts.n for c in ledger.calls),
        )
    for name, ended in Counter(c.facts.id for c, _ in answered if not c.facts.shares_id).items():
        most = sum(call.facts.n for call in ledger.calls if call.facts.id == name)
        yield "finished requests", accounts.finished[name], ended, most
