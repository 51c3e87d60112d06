"""Faults to plant in the V1 engine, each with the invariant that must name it.

The edits are of the newest release. `stored.py` says where each fault's trace is.
"""

from pathlib import Path
from typing import NamedTuple

from conformance.bugs.records import fixes
from conformance.patching.edits import Changes, DoesNotApply, Edit
from tests.faults.connectors import IN_A_CONNECTOR, IN_NIXL, IN_THE_SCHEDULER
from tests.faults.earlier import EARLIER_EDITS
from tests.faults.lookalikes import LOOKALIKES
from tests.faults.ranks import RANK_FAULTS
from tests.faults.reported import REPORTED
from tests.faults.served import SERVED_FAULTS

PLANTED = Changes()  # in an engine's process

_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_MAMBA = "v1.core.single_type_kv_cache_manager:MambaManager"
_POOL = "v1.core.block_pool:BlockPool"
_OUTPUTS = "v1.engine.output_processor:OutputProcessor"
_RUNNER = "v1.worker.gpu.model_runner:GPUModelRunner"
_ROWS = "v1.worker.gpu.states:RequestState"


class Fault(NamedTuple):
    invariant: str
    edit: Edit

    @property
    def needs_runner(self):
        """It is in the part that `sim` replaces."""
        return self.edit.function.startswith("v1.worker.gpu")

    @property
    def is_in_start_up(self):
        """Without it, vLLM refuses the settings that show it."""
        return self.edit.function.startswith("v1.core.kv_cache_planning")


def _fault(invariant, function, old, new):
    return Fault(invariant, Edit(function, old, new))


FAULTS = {
    "row-never-returned": _fault(
        "slot-count", f"{_ROWS}.remove_request", "self.free_indices.append(req_idx)", "pass"
    ),
    "abort-keeps-blocks": _fault(
        "slot-count",
        f"{_SCHEDULER}.finish_requests",
        "delay_free_blocks = False",
        "delay_free_blocks = True",
    ),
    "preempted-keeps-row": _fault(
        "slot-count", f"{_RUNNER}.finish_requests", "if preempted_req_ids:", "if False:"
    ),
    "hit-takes-no-reference": _fault("slot-count", f"{_POOL}.touch", "ref_cnt += 1", "ref_cnt = 1"),
    "abort-not-reported": _fault(
        "finished-id-delivery",
        f"{_SCHEDULER}._free_request",
        "self.finished_req_ids.add(",
        "request.status.name == 'FINISHED_ABORTED' or self.finished_req_ids.add(",
    ),
    "finished-ids-never-cleared": _fault(
        "finished-id-delivery",
        f"{_SCHEDULER}._update_after_schedule",
        "self.finished_req_ids = set()",
        "pass",
    ),
    "preempted-reported-as-finished": _fault(
        "finished-id-delivery",
        f"{_SCHEDULER}._preempt_request",
        "self.reset_preempted_req_ids.add(",
        "self.finished_req_ids.add(",
    ),
    # Undoes the fix of https://github.com/vllm-project/vllm/pull/15043
    "empty-step-skipped": _fault(
        "finished-id-delivery",
        "v1.engine.core:EngineCore.step",
        "future = ",
        "if not scheduler_output.total_num_scheduled_tokens: return {}, False\n        future = ",
    ),
    "row-returned-twice": _fault(
        "single-free", f"{_ROWS}.remove_request", ".append(req_idx)", ".extend([req_idx] * 2)"
    ),
    "old-state-freed-twice": _fault(
        "single-free", f"{_MAMBA}._remove_blocks_in_range", "(freed)", "(freed * 2)"
    ),
    "free-called-twice": _fault(
        "single-free",
        f"{_SCHEDULER}._free_blocks",
        "del self.requests[",
        "self._free_request_blocks(request); del self.requests[",
    ),
    "unknown-abort-raises": _fault(
        "no-crash", f"{_OUTPUTS}.abort_requests", ".pop(request_id, [])", ".pop(request_id)"
    ),
    "output-for-aborted-raises": _fault(
        "no-crash",
        f"{_SCHEDULER}.update_from_output",
        "if request is None or request.is_finished():",
        "if request.is_finished():",
    ),
    "request-never-forgotten": _fault(
        "request-records", f"{_SCHEDULER}._free_blocks", "del self.requests[", "self.requests["
    ),
    "one-token-too-few": _fault(
        "request-records",
        "v1.core.sched.utils:check_stop",
        ">= request.max_tokens",
        ">= request.max_tokens - 1",
    ),
    "front-end-keeps-ids": _fault(
        "request-records", f"{_OUTPUTS}._finish_request", "if not internal_ids:", "if False:"
    ),
    # Undoes the fix of https://github.com/vllm-project/vllm/pull/27987
    "ids-not-made-unique": _fault(
        "no-crash",
        "v1.engine.input_processor:InputProcessor.assign_request_id",
        "-{random_uuid():.8}",
        "",
    ),
    # Undoes the fix of https://github.com/vllm-project/vllm/pull/29387
    "hit-on-state-being-written": _fault(
        "state-provenance", f"{_MAMBA}.has_unmaterialized_hit", "bool(new_computed_blocks)", "False"
    ),
    "evicted-block-stays-cached": _fault(
        "state-provenance",
        f"{_POOL}._maybe_evict_cached_block",
        "self._remove_cached_block_hashes(block)",
        "block.reset_hash()",
    ),
    "preempted-never-requeued": _fault(
        "progress", f"{_SCHEDULER}._preempt_request", "self.waiting.prepend_request(", "("
    ),
    # Undoes the fix of https://github.com/vllm-project/vllm/pull/47272
    "null-block-counted-as-usable": _fault(
        "progress", "v1.core.kv_cache_planning:plan_kv_cache", "memory - block_bytes", "memory"
    ),
    # Undoes the fix of https://github.com/vllm-project/vllm/pull/55450
    "old-states-kept": _fault(
        "bounded-hold", f"{_MAMBA}._remove_blocks_in_range", "continue", "break"
    ),
    "hit-reads-wrong-state": _fault(
        "output-isolation",
        "v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState.add_request",
        "num_computed_tokens - 1)",
        "num_computed_tokens * 0 - 1)",
    ),
}

# The in-process engine runs none of this code. Each comes with the shape of engine that does.
SERVER_FAULTS = {
    "hang-up-never-aborts": (
        _fault(
            "request-records",
            "v1.engine.async_llm:AsyncLLM.generate",
            "await self.abort(q.request_id, internal=True)",
            "self.output_processor.abort_requests([q.request_id], True)",
        ),
        {"front": "async"},
    ),
    "abort-lost-in-step": (
        _fault(
            "request-records",
            "v1.engine.core:EngineCore._process_aborts_queue",
            "self.abort_requests(request_ids)",
            "[self.input_queue.queue.remove(each) for each in list(self.input_queue.queue) "
            "if each[0].name == 'ABORT']",
        ),
        {"front": "async"},
    ),
    "finished-ids-miss-a-rank": (
        _fault(
            "finished-id-delivery",
            "v1.worker.worker_base:WorkerWrapperBase.execute_model",
            "self._apply_mm_cache(scheduler_output)",
            "self.rpc_rank == 1 and scheduler_output.finished_req_ids.clear()",
        ),
        {"pinned": {"tensor_parallel_size": 2}},
    ),
}

_CONNECTOR = "distributed.kv_transfer.kv_connector.v1.offloading"
_OFFLOADER = f"{_CONNECTOR}.scheduler:OffloadingConnectorScheduler"
# They show only with offloading.
OFFLOADING_FAULTS = {
    "loaded-chunk-stays-pinned": _fault(
        "slot-count",
        "v1.kv_offload.cpu.manager:CPUOffloadingManager.complete_load",
        "chunk.ref_cnt -= 1",
        "pass",
    ),
    "aborted-load-keeps-blocks": _fault(
        "slot-count",
        f"{_SCHEDULER}._update_from_kv_xfer_finished",
        "self._free_blocks(self.requests[req_id])",
        "pass",
    ),
    "stores-never-awaited": _fault(
        "state-provenance",
        f"{_CONNECTOR}.worker:OffloadingConnectorWorker.handle_preemptions",
        "self.worker.make_compute_wait(jobs_to_flush)",
        "pass",
    ),
    "load-never-reported": _fault(
        "progress",
        f"{_CONNECTOR}.worker:OffloadingConnectorWorker.get_finished",
        "return set(), finished_recving",
        "return set(), set()",
    ),
    "transfer-never-ends": _fault(
        "progress",
        f"{_CONNECTOR}.worker:OffloadingConnectorWorker.get_finished",
        "self._connector_worker_meta.mark_completed(job_id)",
        "pass",
    ),
    "connector-keeps-request": _fault(
        "request-records", f"{_OFFLOADER}._remove_request", "del self._req_status[req_id]", "pass"
    ),
}

_WINDOW = "v1.core.single_type_kv_cache_manager:SlidingWindowManager"
_CHUNK = "v1.core.single_type_kv_cache_manager:ChunkedLocalAttentionManager"
# Each name begins with the kind of attention that it takes.
LOCAL_FAULTS = {
    "window-freed-a-token-early": _fault(
        "state-provenance",
        f"{_WINDOW}.get_num_skipped_tokens",
        "- self.num_retained_tokens",
        "- self.num_retained_tokens + 1",
    ),
    "window-hit-a-block-short": _fault(
        "state-provenance",
        f"{_WINDOW}.find_longest_cache_hit",
        ">= sliding_window_contiguous_blocks",
        ">= sliding_window_contiguous_blocks - 1",
    ),
    "window-never-freed": _fault(
        "bounded-hold",
        f"{_WINDOW}.get_num_skipped_tokens",
        "num_computed_tokens - self.num_retained_tokens",
        "0",
    ),
    "chunk-freed-a-token-early": _fault(
        "slot-count",
        f"{_CHUNK}.get_num_skipped_tokens",
        "num_computed_tokens // self",
        "(num_computed_tokens + 1) // self",
    ),
    "chunk-never-freed": _fault(
        "bounded-hold", f"{_CHUNK}.get_num_skipped_tokens", "return num_skipped_tokens", "return 0"
    ),
}

_OUTPUT_STATE = "v1.engine.output_processor:RequestState"
# Each takes a kind of request other than the plainest.
REQUEST_FAULTS = {
    "salt-left-out-of-hash": _fault(
        "state-provenance",
        "v1.core.kv_cache_utils:generate_block_hash_extra_keys",
        "start_token_idx == 0 and request.cache_salt",
        "False",
    ),
    "reset-forgets-nothing": _fault(
        "state-provenance",
        "v1.core.kv_cache_manager:KVCacheManager.reset_prefix_cache",
        "not self.coordinator.reset_prefix_cache()",
        "self.block_pool.num_gpu_blocks - self.block_pool.get_num_free_blocks() > 1",
    ),
    "delta-repeats-earlier-tokens": _fault(
        "request-records", f"{_OUTPUT_STATE}._new_completion_output", "if not delta:", "if True:"
    ),
    "final-only-streams": _fault(
        "request-records",
        f"{_OUTPUT_STATE}.make_request_output",
        "if not finished and final_only:",
        "if False:",
    ),
    "idle-session-outlives-its-input": _fault(
        "request-records",
        f"{_SCHEDULER}.add_request",
        "self.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)",
        "pass",
    ),
    "last-input-not-marked": _fault(
        "request-records",
        f"{_OUTPUTS}._update_streaming_request_state",
        "req_state.input_chunk_queue[-1].final = True",
        "pass",
    ),
}

# Each takes enable_lora.
ADAPTER_FAULTS = {
    "adapter-left-out-of-hash": _fault(
        "state-provenance",
        "v1.core.kv_cache_utils:generate_block_hash_extra_keys",
        "_gen_lora_extra_hash_keys(request)",
        "[]",
    ),
    "admitted-adapter-not-counted": _fault(
        "no-crash",
        f"{_SCHEDULER}.schedule",
        "scheduled_loras.add(request.lora_request.lora_int_id)",
        "pass",
    ),
    "last-adapter-slot-never-used": _fault(
        "progress",
        f"{_SCHEDULER}.schedule",
        "len(scheduled_loras) == max_loras",
        "len(scheduled_loras) + 1 == max_loras",
    ),
}

_ENCODER = "v1.core.encoder_cache_manager:EncoderCacheManager"
# Each takes a model with an encoder.
IMAGE_FAULTS = {
    "image-left-out-of-hash": _fault(
        "state-provenance",
        "v1.core.kv_cache_utils:_gen_mm_extra_hash_keys",
        "if not mm_features:",
        "if True:",
    ),
    "held-image-is-dropped": _fault(
        "state-provenance",
        f"{_ENCODER}.get_freed_mm_hashes",
        "return freed",
        "return [*self.cached]",
    ),
    "ending-keeps-its-images": _fault(
        "slot-count",
        f"{_SCHEDULER}._free_request",
        "self.encoder_cache_manager.free(request)",
        "pass",
    ),
    "worker-keeps-evicted-image": _fault(
        "slot-count", f"{_ENCODER}._evict", "self.freed.append(mm_hash)", "pass"
    ),
    "image-hit-stays-freeable": _fault(
        "slot-count",
        f"{_ENCODER}.check_and_update_cache",
        "self.num_freeable_slots -= num_encoder_embeds",
        "pass",
    ),
}

# Each takes a tokenizer.
TEXT_FAULTS = {
    "stop-string-leaves-it-running": _fault(
        "request-records",
        f"{_OUTPUTS}.process_outputs",
        " or not engine_core_output.finished:",
        ":",
    ),
    "failed-grammar-waits-for-ever": _fault(
        "progress",
        f"{_SCHEDULER}.update_from_output",
        "request_errors = self.grammar_compile_error_reqs",
        "request_errors = {}",
    ),
    "mask-is-a-token-behind": _fault(
        "request-records",
        "v1.core.sched.async_scheduler:AsyncScheduler._update_after_schedule",
        "|= request.num_output_placeholders > 0",
        "|= False",
    ),
    "sampled-with-no-mask": _fault(
        "request-records",
        f"{_SCHEDULER}.get_grammar_bitmask",
        "if not structured_output_request_ids:",
        "if True:",
    ),
}

_BACKLOG = "v1.engine.output_processor:StreamingInputOutputCollector"
# Each takes V1's async front.
STREAM_FAULTS = {
    "backlog-merges-answers": _fault(
        "request-records",
        f"{_BACKLOG}.put",
        "self._backlog and not _is_chunk_boundary(self._backlog[-1])",
        "self._backlog",
    ),
    "abort-of-all-tells-nobody": _fault(
        "request-records",
        "v1.engine.core:EngineCoreProc.pause_scheduler",
        "self._send_abort_outputs(aborted_reqs)",
        "pass",
    ),
    "pause-that-waits-aborts": _fault(
        "request-records",
        "v1.engine.core:EngineCoreProc.pause_scheduler",
        'if mode == "abort":',
        'if mode != "keep":',
    ),
}

_ON_ABORT = f"{_SCHEDULER}.finish_requests", "valid_requests.append(request)"
OTHER_EDITS = {
    "cached-prefix-does-not-go-first": Edit(
        "v1.core.sched.scheduler:Scheduler._reorder_waiting_by_cached_prefix",
        "(-cached[i], i)",
        "i",
    ),
    "checkpoint-is-ordered-a-token-early": Edit(
        f"{_MAMBA}.prepare_prefill_checkpoint",
        "offset = ckpt_pos - total_computed_tokens",
        "offset = ckpt_pos - total_computed_tokens - 1",
    ),
    "model-does-not-wait-for-stores": Edit(
        "distributed.kv_transfer.kv_connector.v1.offloading.worker:"
        "OffloadingConnectorWorker.handle_preemptions",
        "self.worker.make_compute_wait(jobs_to_flush)",
        "pass",
    ),
    "cache-is-never-skipped": Edit(
        "v1.request:Request.get_prefix_cache_hit_limit", "params.skip_reading_prefix_cache", "False"
    ),
    "failed-store-is-used": Edit(
        "v1.kv_offload.cpu.manager:CPUOffloadingManager._complete_store", "if success and", "if"
    ),
    "failed-load-is-used": Edit(
        "distributed.kv_transfer.kv_connector.v1.offloading.worker:"
        "OffloadingConnectorWorker.get_finished",
        "self._failed_recving.add(req_id)",
        "pass",
    ),
    "state-keeps-rejected-drafts": Edit(
        "model_executor.layers.mamba.mamba_mixer2:MambaMixer2.conv_ssm_forward",
        "= attn_metadata.num_accepted_tokens",
        "= attn_metadata.num_accepted_tokens; "
        "num_accepted_tokens is None or (num_accepted_tokens := num_accepted_tokens.clamp(min=2))",
    ),
    "embeds-left-out-of-hash": Edit(
        "v1.core.kv_cache_utils:_gen_prompt_embeds_extra_hash_keys",
        "if request.prompt_embeds is None:",
        "if True:",
    ),
    "token-vectors-read-the-cache": Edit(
        "pooling_params:PoolingParams._merge_default_parameters",
        "self.skip_reading_prefix_cache = True",
        "self.skip_reading_prefix_cache = False",
    ),
    "vector-of-the-first-in-batch": Edit(
        f"{_SCHEDULER}.update_from_output", "pooler_outputs[req_index]", "pooler_outputs[0]"
    ),
    "pause-keeps-encoder-entries": Edit(
        f"{_SCHEDULER}.reset_encoder_cache", "self.encoder_cache_manager.reset()", "pass"
    ),
    "pause-is-never-answered": Edit(
        "v1.engine.core:EngineCoreProc._process_input_queue",
        "self._notify_idle_state_callbacks()",
        "pass",
    ),
    "waking-leaves-it-paused": Edit(
        "v1.engine.core:EngineCore.wake_up", "self.resume_scheduler()", "pass"
    ),
    "merged-deltas-lose-tokens": Edit(
        "outputs:RequestOutput.add",
        "completion.token_ids.extend(next_completion.token_ids)",
        "pass",
    ),
    "row-keeps-penalty-counts": Edit(
        "v1.worker.gpu.sample.penalties:PenaltiesState.add_request",
        "self._new_penalties_reqs.append(req_idx)",
        "pass",
    ),
    "encoder-budget-ignored": Edit(
        f"{_ENCODER}.can_allocate", "if num_embeds > encoder_compute_budget:", "if False:"
    ),
    "grammar-never-advances": Edit(
        "v1.structured_output:StructuredOutputManager.accept_tokens",
        "return grammar.accept_tokens(",
        "return True or grammar.accept_tokens(",
    ),
    "chunks-unaligned-with-a-drafter": Edit(
        f"{_SCHEDULER}._mamba_block_aligned_split",
        "if start >= prefill_end:",
        "if start >= prefill_end or self.num_lookahead_tokens:",
    ),
    "idle-block-gains-a-reference": Edit(
        *_ON_ABORT, f"{_ON_ABORT[1]}; self.kv_cache_manager.block_pool.blocks[-1].ref_cnt += 1"
    ),
    "endless-loop": Edit(*_ON_ABORT, "while True: pass"),
    "hard-exit": Edit(*_ON_ABORT, "__import__('os')._exit(7)"),
    "memory-hog": Edit(*_ON_ABORT, "[bytes(1) * 2**23 for _ in iter(int, 1)]"),
    "worker-killed-in-step": Edit(
        "v1.worker.worker_base:WorkerWrapperBase.execute_model",
        "self._apply_mm_cache(scheduler_output)",
        "self.rpc_rank == 1 and __import__('signal').raise_signal(9)",
    ),
    "core-killed-in-step": Edit(
        f"{_SCHEDULER}.schedule", "self.current_step += 1", "__import__('signal').raise_signal(9)"
    ),
    "sampling-raises": Edit(
        "v1.executor.uniproc_executor:UniProcExecutor.collective_rpc",
        "future.set_result(",
        "assert method != 'sample_tokens'; future.set_result(",
    ),
    "stale-outputs-add-up": Edit(
        f"{_SCHEDULER}._preempt_request",
        "request.num_stale_output_tokens = ",
        "request.num_stale_output_tokens += ",
    ),
    "moved-internals": Edit(f"{_SCHEDULER}.__init__", "self.deferred_frees", "self.renamed_frees"),
    "typo-with-speculation": Edit(
        f"{_SCHEDULER}.__init__",
        "self.num_lookahead_tokens = ",
        "speculative_config and speculative_config.methd; self.num_lookahead_tokens = ",
    ),
    "typo-in-a-worker": Edit(
        "v1.worker.worker_base:WorkerWrapperBase.init_device",
        "self.worker.init_device()",
        "self.worker.init_devise()",
    ),
    "deferred-frees-never-run": Edit(
        f"{_SCHEDULER}._drain_deferred_frees", "fence > self.processed_step_seq", "True"
    ),
    "token-repeated": Edit(
        f"{_SCHEDULER}._update_request_with_output",
        "num_new_tokens = len(new_token_ids)",
        "new_token_ids = [request.all_token_ids[-1] for _ in new_token_ids]; "
        "num_new_tokens = len(new_token_ids)",
    ),
    # A crash that no replay shows: only the process that first aborts anything has it.
    "crash-once": Edit(
        *_ON_ABORT,
        "os = __import__('os'); mark = os.environ['VLLM_CONFORMANCE_SCRATCH'] + '/crashed'; "
        "os.path.isdir(mark) or os.mkdir(mark) or os._exit(7); valid_requests.append(request)",
    ),
}


CONNECTOR_FAULTS = {
    name: Fault(*fault) for name, fault in (IN_THE_SCHEDULER | IN_A_CONNECTOR).items()
}
# They cost time, and leave every count and every output right.
COSTLY_FAULTS = {
    "hit-stops-a-block-short": _fault(
        "cache-reuse",
        "v1.core.kv_cache_manager:KVCacheManager.get_computed_blocks",
        "request.get_max_cache_hit_length(max_cache_hit_length)",
        "max(0, request.get_max_cache_hit_length(max_cache_hit_length) - 1)",
    ),
    "generated-blocks-are-not-cached": _fault(
        "cache-reuse",
        "v1.core.kv_cache_manager:KVCacheManager.allocate_slots",
        "cache_blocks(request, num_tokens_to_cache)",
        "cache_blocks(request, min(num_tokens_to_cache, request.num_prompt_tokens))",
    ),
    "newest-block-is-evicted-first": _fault(
        "cache-reuse",
        f"{_POOL}.free_blocks",
        "append_n(blocks_to_evict_last)",
        "append_n(blocks_to_evict_last[::-1])",
    ),
    "victim-goes-to-the-back": _fault(
        "fair-scheduling", f"{_SCHEDULER}._preempt_request", "prepend_request", "add_request"
    ),
    "most-urgent-is-the-victim": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}.schedule",
        "(r.priority, r.arrival_time)",
        "(-r.priority, r.arrival_time)",
    ),
    "every-other-request-runs": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}.schedule",
        "prefill_scheduled |= request.is_prefill_chunk",
        "prefill_scheduled |= request.is_prefill_chunk; req_index += 1",
    ),
}
# The same, each under the kind that it shows as.
WASTEFUL_FAULTS = {
    "lost-hit": _fault(
        "cache-reuse",
        "v1.core.single_type_kv_cache_manager:FullAttentionManager._cache_partial_tail_block",
        "boundary_tokens > num_tokens",
        "boundary_tokens <= num_tokens",
    ),
    "wrong-count": _fault(
        "cache-reuse",
        f"{_SCHEDULER}.schedule",
        "num_local_cached_tokens=num_new_local_computed_tokens",
        "num_local_cached_tokens=0",
    ),
    "needless-preemption": _fault(
        "fair-scheduling",
        "v1.core.kv_cache_manager:KVCacheManager.allocate_slots",
        "deficit = required_blocks - available_blocks",
        "deficit = required_blocks - available_blocks + (required_blocks == 1)",
    ),
    "kept-waiting": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}.schedule",
        "num_running >= self.max_num_active_reqs",
        "num_running >= self.max_num_active_reqs - 1",
    ),
    "short-chunk": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}.schedule",
        "min(num_new_tokens, request_token_budget)",
        "min(num_new_tokens, max(1, request_token_budget - 1))",
    ),
}
# Each passes a limit that an operator has set, and is listed under that.
HEEDLESS_FAULTS = {
    "the token budget": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}.__init__",
        "self.scheduler_config.max_num_scheduled_tokens\n            if",
        "self.scheduler_config.max_num_batched_tokens\n            if",
    ),
    "long_prefill_token_threshold": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}._effective_long_prefill_threshold",
        "num_eligible_reqs <= 1",
        "num_eligible_reqs <= 2",
    ),
    "max_num_active_seqs": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}.schedule",
        "num_running >= self.max_num_active_reqs",
        "num_running >= self.max_num_running_reqs",
    ),
    "watermark": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}.schedule",
        "has_scheduled_reqs=bool(self.running)",
        "has_scheduled_reqs=False",
    ),
    "scheduler_reserve_full_isl": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}.schedule",
        "full_sequence_must_fit=self.scheduler_reserve_full_isl",
        "full_sequence_must_fit=False",
    ),
    "max_async_kv_loads_per_step": _fault(
        "fair-scheduling", f"{_SCHEDULER}.schedule", "num_async_kv_loads += 1", "pass"
    ),
    "max_num_inflight_kv_loads": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}.finish_requests",
        "self._aborted_kv_loads.add(request.request_id)",
        "pass",
    ),
}
# Each leaves every count right.
QUIET_FAULTS = {
    "step-past-the-end": _fault(
        "fair-scheduling", f"{_SCHEDULER}.schedule", "self._needs_no_more_steps(request)", "False"
    ),
    "drafts-are-dropped": _fault(
        "fair-scheduling",
        "v1.core.sched.async_scheduler:AsyncScheduler._update_after_schedule",
        "request.spec_token_ids = spec_token_placeholders",
        "pass",
    ),
    "drafter-is-skipped": _fault(
        "fair-scheduling",
        f"{_SCHEDULER}._drafts_unused",
        "min_num_output_tokens >= request.max_tokens",
        "min_num_output_tokens + 1 >= request.max_tokens",
    ),
    "deltas-come-early": _fault(
        "request-records",
        "v1.engine.output_processor:RequestState.make_request_output",
        ">= self.stream_interval",
        ">= self.stream_interval - 1",
    ),
    "tokens-past-a-stop-string": _fault(
        "request-records",
        f"{_OUTPUTS}._trim_surplus_tokens",
        "del output.new_token_ids[num_kept:]",
        "pass",
    ),
    "block-is-not-zeroed": _fault(
        "state-provenance",
        f"{_SCHEDULER}._get_new_block_ids_to_zero",
        "return new_block_ids_to_zero or None",
        "return None",
    ),
    "adapter-is-not-applied": _fault(
        "slot-count",
        f"{_RUNNER}.add_requests",
        "self.lora_state.add_request(req_id, req_index, new_req_data.lora_request)",
        "pass",
    ),
}
# Each loses a hit that only one rule of `cache-reuse` knows to be owed.
FORGETFUL_FAULTS = {
    "parting-is-not-kept": _fault(
        "cache-reuse",
        "v1.core.kv_cache_manager:KVCacheManager.get_computed_blocks",
        "num_new_computed_tokens + num_uncached if num_uncached else 0",
        "0",
    ),
    "state-is-kept-too-seldom": _fault(
        "cache-reuse",
        f"{_MAMBA}.reachable_block_mask",
        "segment_tokens // block_size",
        "segment_tokens // block_size + 1",
    ),
    "window-is-kept-too-seldom": _fault(
        "cache-reuse",
        f"{_WINDOW}.reachable_block_mask",
        "segment_tokens // block_size",
        "segment_tokens // block_size + 1",
    ),
    "host-has-no-state": _fault(
        "cache-reuse",
        "distributed.kv_transfer.kv_connector.v1.offloading.scheduler:"
        "OffloadingConnectorScheduler._sliding_window_lookup",
        "consecutive_hits += 1",
        "pass",
    ),
    "host-has-no-tail": _fault(
        "cache-reuse",
        "distributed.kv_transfer.kv_connector.v1.offloading.scheduler:"
        "OffloadingConnectorScheduler._lookup_partial_tail_hit",
        "max_boundary <= complete_boundary",
        "True",
    ),
    "answer-is-not-kept": _fault(
        "cache-reuse",
        f"{_MAMBA}.cache_blocks_on_free",
        "if self.keep_decode_resume_state",
        "if False",
    ),
    "head-costs-a-block": _fault(
        "cache-reuse",
        "v1.kv_cache_interface:get_reusable_prefix_length",
        "max(1, num_hash_lookahead_tokens)",
        "1 + 16 * num_hash_lookahead_tokens",
    ),
}
# Only a check that needs no knowledge of the feature sees these.
UNFORESEEN_FAULTS = {
    "hit-is-counted-as-one-token": _fault(
        "accounting",
        "v1.metrics.stats:PrefixCacheStats.record",
        "self.hits += num_hits",
        "self.hits += 1",
    ),
    "usage-counts-the-null-block": _fault(
        "accounting", f"{_POOL}.get_usage", "self.num_gpu_blocks - 1", "self.num_gpu_blocks"
    ),
    "eviction-is-not-announced": _fault(
        "accounting",
        f"{_POOL}._maybe_evict_cached_block",
        "self._emit_block_removed_events(evicted_hashes)",
        "pass",
    ),
    "table-grows-under-other-keys": _fault(
        "returns-to-rest",
        f"{_SCHEDULER}._free_request",
        "self.finished_req_ids.add(",
        "vars(self).setdefault('ends', {})[request.arrival_time] = 1; self.finished_req_ids.add(",
    ),
    "later-chunk-starts-from-no-state": _fault(
        "setting-neutrality",
        "v1.attention.backends.mamba_attn:BaseMambaAttentionMetadataBuilder._compute_common_metadata",
        "num_computed_tokens[num_reqs - num_prefills : num_reqs] > 0",
        "num_computed_tokens[num_reqs - num_prefills : num_reqs] < 0",
    ),
    "head-keeps-no-answer": _fault(
        "cache-reuse",
        "v1.core.kv_cache_coordinator:KVCacheCoordinator.cache_blocks",
        "self.get_num_cacheable_tokens(num_computed_tokens)",
        "self.get_num_cacheable_tokens(min(num_computed_tokens, request.num_prompt_tokens) "
        "if self.block_pool.num_hash_lookahead_tokens else num_computed_tokens)",
    ),
}
# Each takes a real runner.
ADAPTER_SLOT_FAULTS = {
    "removed-adapter-keeps-its-slot": _fault(
        "slot-count",
        "lora.model_manager:LoRAModelManager._deactivate_adapter",
        "self.lora_index_to_id[index] = None",
        "pass",
    ),
    "batch-swaps-its-adapters": _fault(
        "output-isolation",
        "v1.worker.gpu.lora_utils:LoraState.make_lora_inputs",
        "self.lora_ids[idx_mapping]",
        "self.lora_ids[idx_mapping[::-1]]",
    ),
}


NAMED_FAULTS = {
    **FAULTS,
    **{name: fault for name, (fault, _) in SERVER_FAULTS.items()},
    **OFFLOADING_FAULTS,
    **LOCAL_FAULTS,
    **REQUEST_FAULTS,
    **ADAPTER_FAULTS,
    **ADAPTER_SLOT_FAULTS,
    **IMAGE_FAULTS,
    **TEXT_FAULTS,
    **STREAM_FAULTS,
    **CONNECTOR_FAULTS,
    **{name: Fault(*fault[:2]) for name, fault in IN_NIXL.items()},
    **COSTLY_FAULTS,
    **WASTEFUL_FAULTS,
    **HEEDLESS_FAULTS,
    **QUIET_FAULTS,
    **FORGETFUL_FAULTS,
    **UNFORESEEN_FAULTS,
    **{name: Fault(*fault) for name, fault in (SERVED_FAULTS | RANK_FAULTS).items()},
}


def edits_for(name):
    if name.startswith("fix "):
        return fixes()[name.removeprefix("fix ")].edits
    if name.startswith("like "):
        return [LOOKALIKES[name.removeprefix("like ")].edit]
    if name.startswith("report "):
        return REPORTED[name.removeprefix("report ")].edits
    return [NAMED_FAULTS[name].edit if name in NAMED_FAULTS else OTHER_EDITS[name]]


def plant(name):
    """In an engine's process, by the first of its spellings that fits this release."""
    reasons = []
    for edits in (edits_for(name), *EARLIER_EDITS.get(name, ())):
        try:
            return PLANTED.apply(edits)
        except DoesNotApply as reason:
            reasons.append(str(reason))
    raise DoesNotApply(f"{name} cannot be planted: {'; '.join(reasons)}")


def patch_for(name):
    """The value of VLLM_CONFORMANCE_PATCH that makes this change. With "", none is made."""
    return f"{Path(__file__).with_name('plant.py')}::{name}"
