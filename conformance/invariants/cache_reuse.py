"""A prefix that is resident and usable is hit, and eviction follows vLLM's documented order.

It is resident if each cache group has what a hit needs, in whole blocks that were cached for those
very tokens. A request's last token is always computed. Of full attention's cached blocks, the one
that has been unused for longest goes first, and of those freed together the one that ends the
longest prefix. Both are warnings: a lost hit costs time, and changes no output.

Not checked: engines with a connector, MTP or EAGLE; sessions, images, embeddings and pooling by
token; hits inside a block; and which states a Mamba or windowed group chooses to cache or to evict.
"""

from collections.abc import Iterator

from conformance.findings.violations import Signature, Violation
from conformance.model.ledger import Ledger
from conformance.observation.snapshot import Snapshot


def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    for name, hit, resident in ledger.last.lost_hits:
        request = ledger.latest_request[name]
        who = "a preempted request" if request.preemptions else "a new request"
        yield Violation(
            Signature("cache-reuse", "lost-hit", f"admission: {who}"),
            f'"{request.label}" hit {hit} tokens, and the cache held its first {resident}',
            (request.label,),
            severity="warning",
        )
    for block, spared, were_freed_together in ledger.last.early_evictions:
        why = "ends a longer prefix" if were_freed_together else "has been unused for longer"
        yield Violation(
            Signature("cache-reuse", "eviction-order", f"before a block that {why}"),
            f"cached block {block} was evicted before block {spared}, which {why}",
            severity="warning",
        )
