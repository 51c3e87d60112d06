"""A prefix that is resident and usable is hit, and eviction follows vLLM's documented order.

It is resident if each cache group has what a hit needs, in whole blocks that were cached for those
very tokens. A request's last token is always computed. Of full attention's cached blocks, the one
that has been unused for longest goes first, and of those freed together the one that ends the
longest prefix. Whatever vLLM chooses to cache, a prompt that begins with one that has been answered
hits all of that but its last part of a block, or of a `prefix_match_unit`, if nothing was evicted
since. One that goes on from the answer hits the answer's whole blocks too. Where there is full
attention, a third prompt hits the whole blocks that the first two had in common. With offloading, a
prompt loads as much of an earlier one, if the host has never been full. A Mamba or windowed group
keeps what it has computed for each multiple of a retention interval. `num_cached_tokens` is a
request's first hit. A request that asks to skip the cache has none. All are warnings: they change
no token.

With MTP, EAGLE or a connector, only the prompt that begins with another is modelled. For the rest
the trace runs again on a plainer engine. Requests that come one at a time, before any eviction, hit
as much with a connector as without it, and under full attention alone at most one block less with a
head. So do they with a window that retains every block, beside an engine that takes all layers for
full attention. A search does this for the first example of an engine with an ample pool.

Not checked: a head before 0.34.0; answers with a window that retains less, or with Mamba before
0.35.0; loads with options such as `store_threshold`, or once a copy may fail; sessions, images,
embeddings and pooling by token; and which other states a Mamba or windowed group caches or evicts.
"""

from collections.abc import Iterator, Mapping
from math import lcm

from conformance.check.ledger import Ledger
from conformance.check.registry import on_snapshot
from conformance.check.requests import Call
from conformance.check.violations import Signature, Violation
from conformance.observation.events import Output
from conformance.observation.profile import Feature, Profile
from conformance.observation.snapshot import Snapshot

NEEDS = (Feature.PROVENANCE,)
HEAD = "the draft head"


def compare(
    profile: Profile, hits: Mapping[str, int], plain: Mapping[str, int], without: str
) -> Iterator[Violation]:
    block = lcm(*(group.block_size for group in profile.groups))
    for label in filter(plain.__contains__, hits):
        if hits[label] < (plain[label] // block - (without == HEAD)) * block:
            yield Violation(
                Signature("cache-reuse", "lost-hit", f"beside an engine without {without}"),
                f'"{label}" hit {hits[label]} tokens, and {plain[label]} without {without}',
                (label,),
                severity="warning",
            )


def _is_miscounted(ledger: Ledger, call: Call, output: Output) -> bool:
    is_plain = len(call.requests) == 1 and not call.facts.resumable and bool(output.tokens)
    is_followed = Feature.TURNS in ledger.profile.features and not ledger.profile.connector
    return is_plain and is_followed and output.cached != call.requests[0].first_hit


@on_snapshot(order=110)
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
    for name, hit, owed in ledger.last.short_repeats:
        label = ledger.label(name)
        yield Violation(
            Signature(
                "cache-reuse", "lost-hit", "admission: a prompt that begins with an earlier one"
            ),
            f'"{label}" hit {hit} tokens, though an earlier prompt had its first {owed}, '
            "and nothing was evicted since",
            (label,),
            severity="warning",
        )
    for name, hit, owed in ledger.last.short_reloads:
        label = ledger.label(name)
        yield Violation(
            Signature("cache-reuse", "lost-hit", "offloading: a prompt that the host has"),
            f'"{label}" hit or loaded {hit} tokens, though an earlier prompt had its first {owed}, '
            "and the host has had room for every block",
            (label,),
            severity="warning",
        )
    for call, output, *_ in ledger.last.answers:
        if output.cached is not None and _is_miscounted(ledger, call, output):
            yield Violation(
                Signature("cache-reuse", "wrong-count", "output: num_cached_tokens"),
                f'"{call.label}" was told of {output.cached} cached tokens, '
                f"and hit {call.requests[0].first_hit}",
                (call.label,),
                severity="warning",
            )
    for work in ledger.last.work:
        is_hit = work.start and work.tokens is not None
        if is_hit and (request := ledger.latest_request[work.name]).call.facts.skips_cache:
            yield Violation(
                Signature("cache-reuse", "unwanted-hit", "admission: it skips the prefix cache"),
                f'"{request.label}" asked to skip the prefix cache, and hit {work.start} tokens',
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
