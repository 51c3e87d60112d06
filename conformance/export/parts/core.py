"""Drive a scheduler alone, as vLLM's tests/v1/core do."""

from pathlib import Path
from typing import Any

from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from conformance.export.parts import hooks
from conformance.export.parts.given import (
    ACCEPTS_DRAFTS,
    ASKED,
    CHECK_USES,
    DRAFTS,
    HASH_BLOCK_SIZE,
    IN_FLIGHT,
    INDEXES_OUTPUT,
    LAST_ID,
    PATIENCE,
    TOKEN,
)
from conformance.export.parts.watching import Bug


class Core:
    """EngineCore's loop, with a model that always samples TOKEN."""

    def __init__(self, folder: Path) -> None:
        self.scheduler = hooks.create_scheduler(folder)
        if HASH_BLOCK_SIZE:
            init_none_hash(sha256)
            self.hasher = get_request_block_hasher(HASH_BLOCK_SIZE, sha256)
        if IN_FLIGHT > 1:
            self.in_flight: list[Any] = []
        if "admitted" in CHECK_USES:
            self.admitted: list[Any] = []

    def add(self, name: str, prompt: list[int], params: Any, **more: Any) -> None:
        if HASH_BLOCK_SIZE:
            more["block_hasher"] = self.hasher
        self.scheduler.add_request(Request(name, prompt, params, None, **more))
        if "admitted" in CHECK_USES and self.scheduler.requests[name] not in self.admitted:
            self.admitted.append(self.scheduler.requests[name])

    def abort(self, *names: str) -> None:
        self.scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED)

    def step(self, times: int = 1) -> None:
        for _ in range(times):
            batch = self.scheduler.schedule()
            if "on_batch" in CHECK_USES:
                hooks.on_batch(self, batch)
            names, requests = list(batch.num_scheduled_tokens), self.scheduler.requests
            sampled = [[] if requests[n].is_prefill_chunk else [TOKEN] for n in names]
            if ACCEPTS_DRAFTS:
                for name, drafts in batch.scheduled_spec_decode_tokens.items():
                    sampled[names.index(name)] += [TOKEN] * len(drafts)
            if INDEXES_OUTPUT:
                output = ModelRunnerOutput(names, {n: i for i, n in enumerate(names)}, sampled)
            else:
                output = ModelRunnerOutput(names, sampled)
            if IN_FLIGHT > 1:
                self.in_flight.append((batch, output))
                if len(self.in_flight) == IN_FLIGHT:
                    self.scheduler.update_from_output(*self.in_flight.pop(0))
            else:
                self.scheduler.update_from_output(batch, output)
            if DRAFTS:
                drafted = DraftTokenIds(names, [[TOKEN] * DRAFTS for _ in names])
                self.scheduler.update_draft_token_ids(drafted)
            if "after_change" in CHECK_USES:
                hooks.after_change(self)

    def finish(self, name: str) -> None:
        for _ in range(PATIENCE):
            if "resumable" in ASKED and name in self.idle():
                return
            self.step(name in self.scheduler.requests)

    def idle(self) -> list[str]:
        idle = RequestStatus.WAITING_FOR_STREAMING_REQ
        return [n for n, r in self.scheduler.requests.items() if r.status == idle]

    def wind_up(self) -> None:
        if "admitted" in CHECK_USES:
            # The runner hears of earlier endings only when it has something to run.
            self.step(PATIENCE)
            self.add(LAST_ID, [TOKEN], SamplingParams(max_tokens=1))
        if "resumable" in ASKED:
            for _ in range(PATIENCE):
                self.abort(*self.idle())
                self.step()
        else:
            self.step(PATIENCE)
        if "on_stall" in CHECK_USES and (stuck := list(self.scheduler.requests)):
            raise Bug(f"{stuck} never finish")
