"""A model runner that keeps the real one's contract with the scheduler, and makes up tokens.

A token is a hash of those before it, so equal prefixes continue alike, as under a real model.
"""

from collections.abc import Callable
from importlib import import_module
from itertools import accumulate
from typing import Any

import numpy
import torch
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    DraftTokenIds,
    ModelRunnerOutput,
)

from conformance.backends.cpu_v1 import block_copies
from conformance.backends.sim import logprobs
from conformance.backends.sim.stamps import Stamps
from conformance.observation.tokens import GrowingHash, MadeUpTokens, told_in
from conformance.probes.names import has
from conformance.probes.stand_in_errors import breach


class _Sequence:
    def __init__(self, new: Any, has_drafts: bool) -> None:
        tokens, params = new.prefill_token_ids, new.sampling_params
        self.prefill_length = len(tokens)
        # From 0.36.0 the embeddings that have been computed are not sent.
        prompt = len(new.prompt_token_ids or new.prompt_embeds)
        if not new.prompt_token_ids and has("NewRequestData.prompt_embeds_offset"):
            prompt += new.prompt_embeds_offset
        self._generated = len(tokens) - prompt
        self._told = told_in(tokens[:prompt])
        self._bias, self._min_tokens = params.logit_bias, params.min_tokens
        self.logprobs, self.prompt_logprobs = params.num_logprobs, params.prompt_logprobs
        self.samples_at_random = params.temperature > 0
        self.named = has("SamplingParams.logprob_token_ids") and params.logprob_token_ids
        # The real runner scores what it computes of a prompt, and only before the first token.
        self.scored = []
        if self.prompt_logprobs is not None and not self._generated:
            has_start = has("SamplingParams.prompt_logprob_start")
            start = max(new.num_computed_tokens, (has_start and params.prompt_logprob_start) or 0)
            self.scored = tokens[start + 1 :]
        self.rows_to_score = None
        if has("SamplingParams.prompt_logprob_token_ids") and not self._generated:
            # It gives all of these or none.
            is_whole = new.num_computed_tokens <= (params.prompt_logprob_start or 0)
            self.rows_to_score = params.prompt_logprob_token_ids if is_whole else None
        self._tokens = MadeUpTokens(params.seed or 0, tokens)
        self._for_drafts = GrowingHash(tokens) if has_drafts else None

    def accepted(self, drafts: int) -> int:
        """It follows from the tokens, so a trace replays alike."""
        return self._for_drafts.value() % (drafts + 1) if self._for_drafts else 0

    def sample(self, mask: Any = None) -> int:
        if self._generated < len(self._told):
            token = self._told[self._generated]
        elif self._bias and self._generated >= self._min_tokens:
            token = int(max(self._bias, key=self._bias.get))
        else:
            token = self._tokens.following()
        if mask is not None:
            token = self._allowed_by(mask, token)
        self._generated += 1
        self._tokens.add(token)
        if self._for_drafts:
            self._for_drafts.add(token)
        return token

    def _allowed_by(self, mask: Any, wanted: int) -> int:
        """That token, or its neighbour, or any."""
        bits = numpy.unpackbits(numpy.asarray(mask).view(numpy.uint8), bitorder="little")
        allowed = [token for token in (wanted, wanted ^ 1) if bits[token]][:1] or bits.nonzero()[0]
        return int(allowed[self._tokens.value() % len(allowed)]) if len(allowed) else wanted


class _Pooled:
    """Its one vector is the token that would follow. A token's own vector is that token."""

    def __init__(self, new: Any) -> None:
        tokens = new.prefill_token_ids
        self.prefill_length, self.params = len(tokens), new.pooling_params
        if new.pooling_params.task == "embed":
            self.output = torch.tensor([float(MadeUpTokens(0, tokens).following())])
        else:
            # As from a real model, there is none for a token that was not computed.
            self.output = torch.tensor(tokens[new.num_computed_tokens :]).float()[:, None]


def _late_interaction_runner() -> Any:
    return import_module("vllm.v1.pool.late_interaction_runner").LateInteractionRunner()


class _Rows:
    """The table of rows, under the names that the real runner gives it."""

    def __init__(self, capacity: int) -> None:
        self.max_num_reqs = capacity
        self.req_id_to_index: dict[str, int] = {}
        self.index_to_req_id: dict[int, str] = {}
        self.free_indices = list(range(capacity))


class _AwaitingTransfers(AsyncModelRunnerOutput):
    """An output that gains the transfers that have ended by the time that it is read."""

    def __init__(self, output: Any, take: Callable[[Any], None]) -> None:
        self._output, self._take = output, take

    def get_kv_connector_output(self) -> Any:
        return self._output.kv_connector_output

    def get_output(self) -> Any:
        self._take(self._output)
        return self._output


class SimRunner:
    def __init__(self, vllm_config: Any, model: object, connector: Any) -> None:
        self.req_states = _Rows(vllm_config.scheduler_config.max_num_seqs)
        self.kv_caches: list[object] = []
        self.kv_connector = connector
        self.stamps: Stamps | None = None
        self._finished: set[str] = set()
        self._model = model
        self._blocks = vllm_config.cache_config.num_gpu_blocks
        self._draft_length = vllm_config.num_speculative_tokens
        self._next_drafts = self._draft_length
        drafting = vllm_config.speculative_config
        self._varies_drafts = bool(drafting and drafting.num_speculative_tokens_per_batch_size)
        self._pools = vllm_config.model_config.runner_type == "pooling"
        # It scores documents against the queries that it keeps, in the real runner too.
        self.late_interaction: Any = None
        self._new: set[str] = set()
        self._scoring: set[int] = set()  # the rows that ask for any logprobs
        self._sequences: dict[int, Any] = {}
        self._batch: dict[str, tuple[int, int]] = {}  # where each request's work ends, and drafts
        self._awaits_sampling = False

    def get_model(self) -> object:
        return self._model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("embed", "token_embed") if self._pools else ("generate",)

    def execute_model(self, decision: Any) -> Any:
        connector = self.kv_connector
        # Before 0.36.0 `pre_forward` did this.
        if connector and has("ActiveKVConnector.handle_preemptions"):
            connector.handle_preemptions(decision)
        if self.late_interaction:
            self.late_interaction.on_requests_finished(decision.finished_req_ids)
        for name in sorted({*decision.finished_req_ids, *(decision.preempted_req_ids or ())}):
            self._remove_request(name)
        for new in decision.scheduled_new_reqs:
            self._add_request(new)
        block_copies.rehearse(decision.kv_cache_block_copies, self._blocks)
        if not decision.total_num_scheduled_tokens:
            return connector.no_forward(decision) if connector else EMPTY_MODEL_RUNNER_OUTPUT
        if connector:
            connector.pre_forward(decision)
            if self.stamps:
                self.stamps.follow(decision)
            connector.finish_forward()
            self._finished = decision.finished_req_ids
        cached = decision.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        starts.update((new.req_id, new.num_computed_tokens) for new in decision.scheduled_new_reqs)
        for name in decision.num_scheduled_tokens:
            if name not in starts or name not in self.req_states.req_id_to_index:
                raise breach(KeyError(name))
        drafts = decision.scheduled_spec_decode_tokens
        if self._varies_drafts:
            self._next_drafts = decision.num_spec_tokens_to_schedule
        self._new = {new.req_id for new in decision.scheduled_new_reqs}
        self._batch = {
            name: (starts[name] + length, len(drafts.get(name, ())))
            for name, length in decision.num_scheduled_tokens.items()
        }
        if self._pools:
            return self._output(pooler_output=self._pooled())
        self._awaits_sampling = True
        return None

    def forget_batch(self) -> None:
        """A dummy pass uses the buffers in which a batch awaits its sampling."""
        self._awaits_sampling = False

    def sample_tokens(self, grammars: Any) -> Any:
        if not self._awaits_sampling:
            return None
        self._awaits_sampling = False
        masks = self._first_masks(grammars) if grammars else {}
        sampled = [self._sample(name, masks.get(name)) for name in self._batch]
        scores = self._scores(sampled) if self._scoring else {}
        return self._output(sampled_token_ids=sampled, **scores)

    def _scores(self, sampled: list[list[int]]) -> dict[str, object]:
        batch = {
            name: self._sequences[self.req_states.req_id_to_index[name]] for name in self._batch
        }
        of_prompts, of_chosen = {}, {}
        for (name, sequence), tokens in zip(batch.items(), sampled, strict=True):
            if tokens and sequence.scored:
                of_prompts[name] = logprobs.of_prompt(sequence.scored, sequence.prompt_logprobs)
                sequence.scored = []
            if tokens and sequence.rows_to_score is not None:
                of_chosen[name] = logprobs.of_chosen(sequence.rows_to_score)
                sequence.rows_to_score = None
        asked = [each.logprobs for each in batch.values() if each.logprobs is not None]
        asked += (len(each.named) for each in batch.values() if each.named)
        of_sampled = logprobs.of_sampled(sampled, max(asked), [*batch.values()]) if asked else None
        scores = {"logprobs": of_sampled, "prompt_logprobs_dict": of_prompts}
        return scores | {"prompt_token_id_logprobs_dict": of_chosen} if of_chosen else scores

    def _output(self, **results: object) -> Any:
        names = list(self._batch)
        if has("ModelRunnerOutput.req_id_to_index"):
            results["req_id_to_index"] = {name: i for i, name in enumerate(names)}
        output = ModelRunnerOutput(req_ids=names, **results)
        if not (connector := self.kv_connector):
            return output
        is_polled = has("ActiveKVConnector.transfer_results_taker")
        take = connector.transfer_results_taker() if is_polled else None
        output.kv_connector_output = connector.post_forward(self._finished)
        return _AwaitingTransfers(output, take) if take else output

    def take_draft_token_ids(self) -> Any:
        names = list(self._batch)
        return DraftTokenIds(names, [[-1] * self._next_drafts for _ in names])

    def _add_request(self, new: Any) -> None:
        self._remove_request(new.req_id)
        rows = self.req_states
        if not rows.free_indices:
            raise breach(
                AssertionError("the scheduler sent more requests than the worker has rows")
            )
        row = rows.req_id_to_index[new.req_id] = rows.free_indices.pop()
        rows.index_to_req_id[row] = new.req_id
        if self._pools:
            self._sequences[row] = _Pooled(new)
            if new.pooling_params.late_interaction_params:
                self.late_interaction = self.late_interaction or _late_interaction_runner()
                self.late_interaction.register_request(new.req_id, new.pooling_params)
            return
        sequence = self._sequences[row] = _Sequence(new, bool(self._draft_length))
        if sequence.scored or sequence.logprobs is not None or sequence.rows_to_score is not None:
            self._scoring.add(row)

    def _remove_request(self, name: str) -> None:
        rows = self.req_states
        if (row := rows.req_id_to_index.pop(name, None)) is not None:
            del rows.index_to_req_id[row], self._sequences[row]
            rows.free_indices.append(row)
            self._scoring.discard(row)

    def _first_masks(self, grammars: Any) -> dict[str, Any]:
        """Each request has a row for each of its drafts, or for as many as any may have."""
        names, rows = grammars.structured_output_request_ids, grammars.grammar_bitmask
        is_padded = len(rows) == len(names) * (1 + self._draft_length)
        sizes = (1 + (self._draft_length if is_padded else self._batch[name][1]) for name in names)
        return dict(zip(names, map(rows.__getitem__, accumulate(sizes, initial=0)), strict=False))

    def _pooled(self) -> Any:
        names = list(self._batch)
        batch = [self._sequences[self.req_states.req_id_to_index[name]] for name in names]
        are_done = [
            self._batch[n][0] >= s.prefill_length for n, s in zip(names, batch, strict=True)
        ]
        outputs = [
            s.output if is_done else None for s, is_done in zip(batch, are_done, strict=True)
        ]
        if not self.late_interaction:
            return outputs
        params = [each.params for each in batch]
        return self.late_interaction.postprocess_pooler_output(outputs, params, names, are_done)

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        if self.late_interaction:
            self.late_interaction.release_queries(query_keys)

    def _sample(self, name: str, mask: Any) -> list[int]:
        end, drafts = self._batch[name]
        sequence = self._sequences[self.req_states.req_id_to_index[name]]
        if end < sequence.prefill_length:
            return []
        # The drafts are placeholders, which no grammar has passed.
        # Nor has a new row any: those that pad its first step are zeros, and are rejected.
        if not drafts or mask is not None or name in self._new:
            return [sequence.sample(mask)]
        return [sequence.sample() for _ in range(sequence.accepted(drafts) + 1)]
