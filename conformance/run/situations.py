"""Which situations a run got into, so that a pass with nothing exercised shows."""

from collections import Counter

from conformance.check.ledger import Ledger
from conformance.check.pair import Pair
from conformance.check.ranks import Ranks
from conformance.check.requests import Phase
from conformance.observation.calls import KEEP, AbortRequests, AddRequest
from conformance.observation.events import Event, Filling, HandedOver, LookedUp, Reported
from conformance.observation.facts import CUMULATIVE, decoded
from conformance.trace.ops import (
    Abort,
    Add,
    CallMethod,
    Compile,
    Deliver,
    DeliverMessages,
    LoadAdapter,
    Op,
    Pause,
    Read,
    RemoveAdapter,
    Step,
    Transfer,
)

ILLEGAL = "illegal input"
BELOW_HTTP = "add: straight to AsyncLLM, as no route carries it"


def count_before(ledger: Ledger, op: Op, reached: Counter[str]) -> None:
    if isinstance(op, Abort):
        if op.hang_up and (client := ledger.clients.get(op.id)) and client.held_at:
            reached[f"hang-up: held at its {client.held_at}"] += 1
        call = ledger.latest_call.get(op.id)
        for phase in {request.phase for request in call.requests} if call else {"unknown"}:
            reached[f"abort: {phase}"] += 1
        if call and call.is_open:
            if not ledger.transfers.loading.isdisjoint(call.requests):
                reached["abort: loading"] += 1
            if not ledger.transfers.unanswered.isdisjoint(call.requests):
                reached["abort: awaiting a lookup"] += 1
            if op.hang_up:
                reached["hang-up" if call.reads else "hang-up: never read"] += 1
            if all(request.phase is Phase.ENDED for request in call.requests) and call.reads:
                reached["abort: ended, its output on the way"] += 1
    elif isinstance(op, CallMethod):
        reached[f"call: {op.method}"] += 1
    elif isinstance(op, LoadAdapter) and op != LoadAdapter(op.adapter):
        reached["load_adapter: under another name, or with other weights"] += 1
    elif isinstance(op, Pause):
        if op.sleep or op.generation:
            reached[
                f"pause: sleep at level {op.level}" if op.sleep else "pause: of generation"
            ] += 1
        if not ledger.runnable:
            return
        if op.mode != KEEP:
            reached[f"pause: {op.mode}, with requests live"] += 1
        if op.clears:
            reached[f"pause: {'sleep' if op.sleep else 'clear_cache'}, with requests live"] += 1
    elif isinstance(op, Read) and any(call.answered for call in ledger.calls_of(op.id)):
        reached["read: a session's answers, late"] += 1
    elif isinstance(op, Compile) and op.fails:
        reached["compile: fails"] += 1
    elif isinstance(op, RemoveAdapter):
        if any(request.call.facts.adapter == op.adapter for request in ledger.running()):
            reached["remove_adapter: in use"] += 1
    elif isinstance(op, Add):
        if op.images:
            reached["add: images"] += 1
        if op.embeds:
            reached[f"add: embeddings {'alone' if op.has_no_text else 'among tokens'}"] += 1
        if ledger.profile.pools:
            reached[f"add: pooled {'by token' if op.per_token else 'whole'}"] += 1
        if op.hang_up_after is not None:
            reached["hang-up: in an add"] += 1
        if op.penalties:
            reached["add: penalties"] += 1
        if op.stops_on_string:
            reached["add: a stop string"] += 1
        if op.id in ledger.latest_call:
            reached["add: ID used again"] += 1
        for name in decoded(op.params) if op.params else ():
            reached[f"add: {name}"] += 1
        if op.grammar:
            reached["add: a grammar"] += 1
        if op.salt:
            reached["add: a salt"] += 1
        if ledger.profile.policy == "priority" and any(
            request.call.facts.priority != op.priority for request in ledger.live()
        ):
            reached["add: beside another priority"] += 1
        if op.n > 1:
            reached["add: n above 1"] += 1
        if op.outputs != CUMULATIVE:
            reached[f"add: {op.outputs} outputs"] += 1
        if op.prefix and (of := ledger.latest_call.get(op.prefix.of)):
            if of.facts.salt != op.salt:
                reached["add: a prefix under another salt"] += 1
            if of.facts.images and op.images and of.facts.images[0] != op.images[0]:
                reached["add: a prefix with another image"] += 1
            if of.facts.embeds and op.embeds and of.facts.embeds[0].id != op.embeds[0].id:
                reached["add: a prefix with other embeddings"] += 1
            if of.facts.adapter != op.adapter:
                reached["add: a prefix under another adapter"] += 1
        if op.adapter:
            reached["add: an adapter"] += 1
            adapters = {op.adapter, *(request.call.facts.adapter for request in ledger.live())}
            if len(adapters - {0}) > ledger.profile.max_adapters:
                reached["add: more adapters than fit"] += 1


def count_after(ledger: Ledger, reached: Counter[str]) -> None:
    last = ledger.last
    if not last.legal:
        reached[ILLEGAL] += 1
    elif last.failure and last.is_refusal:
        reached[f"{last.sort}: refused, with a reason"] += 1
    elif (sort := last.sort) not in ("add", "abort", "step", "serve") and not last.failure:
        reached[sort] += 1
    for conversed in last.conversed:
        if any(b'"tool_calls":[{' in each.body for each in conversed.exchanges):
            reached["response: a tool call"] += 1
        for each in conversed.exchanges:
            reached[f"{each.route}: {'hung up' if conversed.has_hung_up else each.status}"] += 1
    for request in last.ended:
        if request.ended_by != "abort":
            reached[f"ended: {request.ended_by}"] += 1
    if last.preempted and isinstance(last.op, Step):
        for request in last.preempted:
            reached["preemption"] += 1
            if request.furthest < request.call.context:
                reached["preemption: mid-prefill"] += 1
    if last.gauges:
        reached["statistics: counted"] += 1
    if last.logged:
        reached["statistics: logged"] += 1
    if last.cache_events:
        reached["cache events"] += last.cache_events
    if last.accepted_drafts:
        reached["drafts accepted"] += last.accepted_drafts
    if last.encoding and last.encoding.is_any_reused:
        reached["encoder cache hit"] += 1
    for moved in last.moved:
        reached[
            f"offloading: {'failed ' * moved.has_failed}{'store' if moved.stores else 'load'}"
        ] += 1
    for event in last.from_connector:
        if situation := _of_connector(event):
            reached[f"connector: {situation}"] += 1
    for work in last.work:
        if work.tokens is not None and work.start:
            resumed = ledger.latest_request[work.name].call.answered
            reached["session resumed" if resumed else "prefix cache hit"] += 1
            if work.start % ledger.profile.block_size and not resumed:
                reached["prefix cache hit: inside a block"] += 1
        if work.tokens is not None and work.start + work.length < len(work.tokens):
            reached["prompts chunked"] += 1
        if work.drafts:
            reached["drafts verified"] += 1
            if work.drafts < ledger.profile.lookahead:
                reached["drafts verified: fewer than the most"] += 1
        for cache in ledger.local_caches:
            size, end = cache.block_size, work.start + work.length
            if passed := cache.first_read(end) // size - cache.first_read(work.start) // size:
                reached["blocks left behind"] += passed


def count_on_pair(pair: Pair, ledger: Ledger, reached: Counter[str]) -> None:
    """Before the pair's model has followed the transition."""
    last = ledger.last
    reached["transitions across two engines"] += 1
    if ledger is pair.prefill:
        if isinstance(last.op, AbortRequests) and last.ended:
            reached["pair: abort on the prefill engine"] += 1
        for name, *_ in last.completions:
            if ledger.latest_request[name].call.facts.id not in pair.copied:
                reached["pair: blocks given up with no copy"] += 1
    elif isinstance(last.op, AddRequest) and last.op.facts and last.op.facts.prefill:
        reached[f"pair: hand-over, to {'push' if pair.pushes else 'pull'}"] += 1
    elif isinstance(last.op, DeliverMessages) and last.op.lost:
        reached["pair: messages lost"] += 1
    elif isinstance(last.op, Transfer):
        reached[f"pair: copy {'fails' if last.op.fails else 'ends'}"] += 1


def count_on_ranks(ranks: Ranks, reached: Counter[str]) -> None:
    seen, before = ranks.seen, ranks.before
    reached["transitions across data-parallel ranks"] += 1
    if before.is_wave_on and not seen.is_wave_on:
        reached["ranks: a wave ends"] += 1
    if any(state.is_blocked for state in seen.ranks):
        reached["ranks: one waits for another"] += 1
    if isinstance(ranks.op, Deliver):
        reached[f"ranks: a late message {ranks.op.link}"] += 1
    if ranks.pause and len({ledger.paused for ledger in ranks.ledgers}) > 1:
        reached["ranks: a pause has reached only some"] += 1


def _of_connector(event: Event) -> str | None:
    match event:
        case LookedUp(tokens=None):
            return "lookup not yet known"
        case LookedUp():
            return "lookup"
        case Filling():
            return "later load" if event.is_async else "load at once"
        case HandedOver(keeps=True):
            return "send"
        case Reported() if event.failed or event.bad_blocks:
            return "failed load" if event.failed else "failed block"
    return None
