"""A running request holds no more blocks than its cache groups need.

The model of each kind of cache, in `conformance.check.caches`, says how many that is.
"""

from collections.abc import Iterator

from conformance.check.ledger import Ledger
from conformance.check.registry import on_snapshot
from conformance.check.violations import Signature, Violation
from conformance.observation.snapshot import Snapshot


@on_snapshot(order=70)
def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    last = ledger.last
    is_unchanged = seen.pools == last.before.pools and not last.changed_rights
    if not last.work or seen.is_stale or is_unchanged:
        return
    for pool, earlier in zip(seen.pools, last.before.pools, strict=False):
        if pool.on_worker or not pool.for_running or (pool is earlier and not last.changed_rights):
            continue
        # A hold grows only in a step that schedules its request.
        for work in last.work:
            name, request = work.name, ledger.latest_request[work.name]
            if not request.is_running:
                continue
            for cache, table, was in zip(ledger.caches, pool.holders, earlier.holders, strict=True):
                blocks = table.get(name, ())
                if work.tokens is None and blocks is was.get(name):
                    continue
                if len(blocks) > (needed := cache.most_blocks(request)):
                    yield Violation(
                        Signature("bounded-hold", "excess", f"{cache.kind}: kept in {pool.table}"),
                        f'"{request.label}" holds {len(blocks)} {cache.kind} blocks after '
                        f"{request.reached} tokens, and needs at most {needed}",
                        (request.label,),
                    )
