"""A running request holds no more blocks than its cache groups need.

Attention needs room for the tokens computed so far and those reserved ahead. A Mamba state needs
one block, and one for each draft. Where the state moves from block to block, it may also keep the
last full block for the cache, and each decision in flight needs one more, or two if it can save a
checkpoint. A session's next input starts behind the drafts' blocks of its last answer, which are
freed only as that input is computed.
"""

from collections.abc import Iterator

from conformance.findings.violations import Signature, Violation
from conformance.model.ledger import Ledger
from conformance.model.requests import Request
from conformance.observation.profile import Group, Profile
from conformance.observation.snapshot import Snapshot


def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    profile = ledger.profile
    # A hold grows only in a step that schedules its request.
    for name in dict.fromkeys([work.name for work in ledger.last.work]):
        request = ledger.latest_request[name]
        if not request.is_running:
            continue
        for pool in seen.pools:
            if pool.on_worker or not pool.for_running:
                continue
            for group, table in zip(profile.groups, pool.holders, strict=True):
                held, needed = len(table.get(name, ())), _needed(profile, group, request)
                if held > needed:
                    yield Violation(
                        Signature("bounded-hold", "excess", f"{group.kind}: kept in {pool.table}"),
                        f'"{request.label}" holds {held} {group.kind} blocks after '
                        f"{request.reached} tokens, and needs at most {needed}",
                        (request.label,),
                    )


def _needed(profile: Profile, group: Group, request: Request) -> int:
    if group.kind == "fixed state":
        return 1 + profile.lookahead
    if group.kind == "moving state":
        drafts = profile.lookahead * (2 if request.call.answered else 1)
        return 2 + drafts + profile.in_flight * (2 if group.checkpoints else 1)
    tokens = request.reached
    if profile.reserves_prompt:
        tokens = max(request.furthest + 1, len(request.call.prompt))
    elif request.call.answered:
        # A session keeps its blocks from one input to the next.
        tokens = request.furthest
    sequences = request.call.add.n if len(request.call.requests) == 1 else 1
    return sequences * -(-(tokens + profile.lookahead) // group.block_size)
