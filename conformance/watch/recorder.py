"""The flight recorder: what arrived at one scheduler and when, with stand-ins for all content."""

import secrets
import time
from hashlib import blake2b
from itertools import repeat
from typing import Any

from conformance.observation.facts import RequestFacts
from conformance.probes.v1.settings import plain_settings
from conformance.watch.guard import Guard
from conformance.watch.reporter import reporter

_MOST_BLOCKS = 1 << 15  # in each of two generations
_SECRET = secrets.token_bytes(16)


def _stand_in(number: int) -> int:
    """Equal for equal numbers, and of no use for guessing what they were made from."""
    return number and int.from_bytes(blake2b(b"%d" % number, digest_size=4, key=_SECRET).digest())


class Recorder:
    def __init__(self, engine: int, scheduler: Any) -> None:
        self.steps = 0
        self._engine, self._generation = engine, -1
        config = scheduler.vllm_config
        self._opening = {"model": config.model_config.model, "settings": plain_settings(scheduler)}
        self._unit = scheduler.kv_cache_manager.block_pool.hash_block_size
        # The last request that had each block's prefix. This stays in memory.
        self._owners: dict[int, str] = {}
        self._older_owners: dict[int, str] = {}
        self.write = Guard("the flight recorder")(self._write)

    def added(self, request: Any, facts: RequestFacts) -> None:
        fields = {
            "priority": facts.priority,
            "salt": _stand_in(facts.salt),
            "adapter": facts.adapter,
            "skips_cache": facts.skips_cache,
            "images": [(_stand_in(each.id), each.at, each.tokens) for each in facts.embeds],
            "prefix": self._longest_prefix(request),
        }
        given = {name: value for name, value in fields.items() if value}
        self.write("add", id=facts.id, prompt=facts.prompt, max_tokens=facts.max_tokens, **given)
        self._note_owner(request, 0)

    def ended(self, request: Any, reason: str) -> None:
        self.write("end", id=request.request_id, reason=reason, tokens=request.num_output_tokens)
        # A later prompt may go on from its answer.
        self._note_owner(request, request.num_prompt_tokens // self._unit)

    def _longest_prefix(self, request: Any) -> tuple[str, int] | None:
        longest = None
        for blocks, key in enumerate(map(hash, request.block_hashes), 1):
            if not (owner := self._owners.get(key) or self._older_owners.get(key)):
                break
            longest = owner, blocks * self._unit
        return longest

    def _note_owner(self, request: Any, first: int) -> None:
        if len(self._owners) > _MOST_BLOCKS:
            self._owners, self._older_owners = {}, self._owners
        keys = map(hash, request.block_hashes[first:])
        self._owners.update(zip(keys, repeat(request.request_id)))

    def _write(self, what: str, **fields: object) -> None:
        journal = reporter().journal
        common = {"engine": self._engine, "step": self.steps, "time": time.time()}
        if self._generation != journal.generation:
            self._generation = journal.generation
            journal.append({"what": "engine", **common, **self._opening})
        journal.append({"what": what, **common, **fields})
