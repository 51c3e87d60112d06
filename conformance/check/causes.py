"""The wording of causes: what tells apart two findings of one invariant and kind.

The invariants detect, and call this only once they have. A cause is part of a signature, which
users have stored, so none of these words may change.
"""

from conformance.check.ledger import Ledger
from conformance.check.requests import Call, Phase, Request
from conformance.check.shadow_memory import BadRead
from conformance.observation.calls import EngineCall, ResetPrefixCache
from conformance.observation.events import Preempted
from conformance.observation.profile import OFFLOADING

_PREEMPTED, _SHARING = "a preempted request", "a waiting request that shares a prefix"
OF_DRAFTS = "speculation: not as from a prompt"


def of_lost_id(ledger: Ledger, request: Request) -> str:
    last, table = ledger.last, ledger.profile.pending_table
    # An ID that joins the table and is taken within one step was never seen pending.
    taken_at_once = last.ids_taken_by and last.sort != "step" and request.ended_by != "ignored"
    if request.was_pending or taken_at_once:
        return f"{last.sort}: dropped by {last.ids_taken_by or f'whatever empties {table}'}"
    return f"{of_ending(request)}: never put in {table}"


def of_ending(request: Request) -> str:
    if request.ended_by in ("abort", "ignored"):
        return request.ended_by
    return "finish after preemption" if request.ended_while is Phase.PREEMPTED else "finish"


def of_crash(ledger: Ledger) -> tuple[str, tuple[str, ...]]:
    """The circumstance, and the requests that led to it."""
    circumstance, culprits = _slot_shortage(ledger)
    known_before, suspects = before_crash(ledger, op := ledger.last.at_fault)
    is_reset = isinstance(op, ResetPrefixCache)
    return known_before if is_reset else circumstance, culprits or suspects


def before_crash(ledger: Ledger, op: EngineCall) -> tuple[str, tuple[str, ...]]:
    """The part of that which does not depend on what the operation did."""
    limit, live = ledger.profile.max_model_len, ledger.live()
    overlong = (r for r in live if r.on_worker and r.call.context + r.call.facts.resumable > limit)
    is_reset = isinstance(op, ResetPrefixCache) and ledger.profile.connector
    return _other_holders(ledger, live) if is_reset else "", tuple(r.label for r in overlong)


def _other_holders(ledger: Ledger, live: list[Request]) -> str:
    """What else holds blocks, with a connector, once the running requests are preempted."""
    loads = ledger.transfers.unused_loads
    if any(r.call.answered and not r.is_running and r not in loads for r in live):
        return ""
    if ledger.transfers.loading or not loads.isdisjoint(live):
        return " with blocks held for a load"
    if ledger.transfers.sending or any(pool.borrowed for pool in ledger.snapshot.pools):
        return " with blocks held for a send"
    return " with frees deferred" if ledger.profile.in_flight > 1 else ""


def _slot_shortage(ledger: Ledger) -> tuple[str, tuple[str, ...]]:
    """Several faults end in the same exception when slots run out. Who holds them tells which."""
    last = ledger.last
    if not ledger.profile.slots:
        return "", ()
    pool = last.before.slots
    (holders,) = pool.holders
    wanted = len({(work.name, work.sequence) for work in last.work if work.name not in holders})
    spare = pool.capacity - pool.held
    # Where the model keeps a slot for padding, the last one is not to be had.
    if not wanted or wanted < spare + (pool.free is not None):
        return "", ()
    releasing = {name for name, _ in last.delivered}
    returned = sum(len(holders.get(name, ())) for name in releasing)
    if wanted < spare + returned + (pool.free is not None):
        return " with slots awaiting release" if pool.keeps_preempted else "", ()
    requests = [ledger.holder(pool, name) for name in holders if name not in releasing]
    if leakers := [r.label for r in requests if r and r.ended_by and r not in ledger.unsettled]:
        return " with slots leaked", tuple(leakers)
    preempted = any(request and request.preemptions for request in requests)
    return f" with slots held by {'preempted' if preempted else 'running'} requests", ()


def of_stall(ledger: Ledger, live: list[Request]) -> str:
    sessions = [request.call for request in live if request.call.answered]
    if not ledger.transfers.unused_loads.isdisjoint(live):
        who = "a request that holds a loaded prefix"
    elif sessions:
        who = "a resumed session" if len(sessions) == 1 else "each of several resumed sessions"
    elif ledger.running():
        who = "a running request"
    elif ledger.in_phase[Phase.PREEMPTED]:
        who = _PREEMPTED
    else:
        who = _SHARING if _shares_prefix(ledger, [r.call for r in live]) else "a waiting request"
    is_inside = who in (_PREEMPTED, _SHARING) and ledger.profile.matches_inside_blocks
    return f"{who} is never scheduled{', with hits inside a block' * is_inside}"


def _shares_prefix(ledger: Ledger, calls: list[Call]) -> bool:
    """With a request that has run, whose blocks may be cached."""
    run = {call.prompt[:1] for call in ledger.calls if any(r.furthest for r in call.requests)}
    return any(call.prompt[:1] in run for call in calls)


def of_bad_read(ledger: Ledger, read: BadRead) -> tuple[str, str]:
    """Its kind too, which goes by the same evidence."""
    layer, request = read.cache.layer, ledger.latest_request[read.name]
    call, published = request.call, read.publication
    if read.outlived_reset:
        return "stale", f"prefix hit: {layer} block cached before a reset"
    if len(read.found.writes) > 1 and not read.cache.grows:
        first, *_, last = read.found.writes
        return "overwritten", f"prefill: its {last} and its last {first} share a block"
    if not read.on_admission:
        return "overwritten", f"running: {layer} block {'changed' if read.block else 'missing'}"
    never_ran = bool(published and Preempted in map(type, published.later_in_decision))
    if read.other_key and not never_ran:
        return "foreign", f"prefix hit: {layer} block cached under another {read.other_key}"
    # A session that has kept its blocks loads nothing, whatever they once held.
    # A block that was cached for a chunk that never ran has been given out since its load.
    if read.suspect and not never_ran and (request.preemptions or not call.answered):
        return (
            "unwritten",
            f"{OFFLOADING if ledger.profile.offloads else 'connector'}: {read.suspect}",
        )
    if call.answered:
        profile = ledger.profile
        sort = "append with a step in flight" if profile.in_flight > 1 else "append"
        sort = "append after speculation" if profile.lookahead else sort
        return "unwritten", f"{sort}: {layer} block does not match the session"
    if published is None:
        return "unwritten", f"admission: {layer} block was never cached"
    if never_ran:
        return "unwritten", f"preemption: cached by {published.by} for a chunk that never ran"
    if any(target == published.source for _, target in published.copies):
        return "unwritten", f"same step: {layer} block copied from one that awaits its own copy"
    when = "same step" if published.decision == read.decision else "prefix hit"
    return "unwritten", f"{when}: {layer} block cached by {published.by}"


def of_difference(ledger: Ledger, request: Request) -> str:
    """No probe sees which function spoiled a state, so the cause is what the request met."""
    if request.preemptions:
        met = "preemption"
    else:
        met = "chunked prefill" if ledger.profile.chunks_prompts else "a shared batch"
    return f"multi-step, {met}" if ledger.profile.steps_per_decision > 1 else met
