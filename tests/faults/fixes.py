"""Small changes under which a fixture passes. They confirm a cause, and are not fit to ship."""

from typing import NamedTuple

from tests.faults.edits import Edit

_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_MANAGERS = "v1.core.single_type_kv_cache_manager"


class Fix(NamedTuple):
    vllm: str
    edits: tuple[Edit, ...]


def _newest(function, old, new):
    return Fix("0.35.0", (Edit(function, old, new),))


def _session_starts_over(condition):
    return _newest(
        f"{_SCHEDULER}._update_request_as_session",
        "session._output_token_ids.clear()",
        f"session._output_token_ids.clear()\n        if {condition}: "
        "self._free_request_blocks(session); session.num_computed_tokens = 0",
    )


def _when_nothing_can_run(statement):
    return _newest(
        f"{_SCHEDULER}.schedule",
        "has_scheduled_reqs=bool(self.running),\n                )",
        "has_scheduled_reqs=bool(self.running))\n                "
        f"if new_blocks is None and not self.running: {statement}",
    )


_HIT_IS_GIVEN_UP = _when_nothing_can_run(
    "self.kv_cache_manager.evict_blocks("
    "{block.block_id for group in new_computed_blocks.blocks for block in group})"
)

_TAKES_OTHERS_BLOCKS = _when_nothing_can_run(
    "[(self._free_request_blocks(other), setattr(other, 'num_computed_tokens', 0)) "
    "for other in self.kv_holding_waiting if other is not request]"
)
_RUNNER = "v1.worker.gpu.model_runner:GPUModelRunner"

FIXES = {
    "resume-from-unwritten-state": _newest(
        f"{_SCHEDULER}.schedule",
        "req_to_new_blocks.pop(preempted_req_id)",
        "self.kv_cache_manager.evict_blocks({block.block_id for group in "
        "req_to_new_blocks.pop(preempted_req_id).blocks for block in group})",
    ),
    "chained-block-copy-reads-zeros": _newest(
        f"{_MANAGERS}:SingleTypeKVCacheManager.get_num_blocks_to_allocate",
        "num_new_blocks += 1",
        "num_new_blocks += 1 + self.block_pool.num_gpu_blocks * "
        "any(new_computed_blocks[-1] is target for _, target in self._pending_cow_copies)",
    ),
    "partial-hit-copies-block-being-computed": _newest(
        f"{_MANAGERS}:SingleTypeKVCacheManager.get_num_blocks_to_allocate",
        "num_new_blocks += 1",
        "num_new_blocks += 1 + self.block_pool.num_gpu_blocks * "
        "(new_computed_blocks[-1].block_id in self.new_block_ids)",
    ),
    "checkpoint-inside-conv-window-raises": _newest(
        "model_executor.layers.mamba.mamba_mixer2:MambaMixer2.get_cache_checkpoint_alignment",
        "return 1",
        "return self.conv_kernel_size",
    ),
    "checkpoint-overwrites-last-state": _newest(
        f"{_MANAGERS}:MambaManager._needs_internal_checkpoint", "and query_end >= prefill_end", ""
    ),
    "forced-reset-fails-on-session": _newest(
        f"{_SCHEDULER}.reset_prefix_cache",
        "while self.running:",
        "for session in self.kv_holding_waiting: "
        "self._free_request_blocks(session); session.num_computed_tokens = 0\n"
        "            while self.running:",
    ),
    "parallel-sampling-abort-keeps-parent": _newest(
        "v1.engine.output_processor:OutputProcessor.abort_requests",
        "request_ids_to_abort.append(request_id)",
        "request_ids_to_abort.append(request_id); req_state.parent_req and "
        "self.parent_requests.pop(req_state.parent_req.request_id, None)",
    ),
    "partial-hit-never-fits": _HIT_IS_GIVEN_UP,
    "partial-hit-never-fits-after-preemption": _HIT_IS_GIVEN_UP,
    "async-prefill-preempts-itself-mamba2": _newest(
        f"{_SCHEDULER}.schedule",
        "if not self._request_blocks_can_be_freed(preempted_req):",
        "if preempted_req is request and request.num_in_flight_tokens:",
    ),
    "pipeline-runs-drafts-alone": _newest(
        f"{_SCHEDULER}._update_after_schedule",
        "request.num_in_flight_tokens += num_scheduled_token",
        "request.num_in_flight_tokens += num_scheduled_token; request.next_decode_eligible_step = "
        "self.current_step + self.parallel_config.pipeline_parallel_size",
    ),
    "sessions-deadlock-on-held-blocks": _TAKES_OTHERS_BLOCKS,
    "loaded-requests-deadlock": _TAKES_OTHERS_BLOCKS,
    "load-takes-sessions-row": _newest(
        f"{_SCHEDULER}._enqueue_waiting_request",
        "self.kv_holding_waiting.add_request(request)",
        "self.kv_holding_waiting.prepend_request(request)",
    ),
    "partial-hit-caches-stale-state": Fix(
        "0.34.0",
        (
            Edit(
                f"{_SCHEDULER}._mamba_block_aligned_split",
                "if start % block_size != 0 and not use_internal_checkpoint",
                "if start % block_size != 0",
            ),
        ),
    ),
    "offload-stores-zeroed-block": _newest(
        f"{_RUNNER}.execute_model",
        "self.finish_requests(scheduler_output)",
        "self.kv_connector.kv_connector.handle_preemptions(scheduler_output.kv_connector_metadata)"
        "; self.finish_requests(scheduler_output)",
    ),
    "sync-load-misses-state-copy": _newest(
        f"{_RUNNER}.execute_model",
        "self.model_state.preprocess_state(",
        "self.kv_connector.pre_forward(scheduler_output); "
        "scheduler_output.kv_connector_metadata.load_jobs.clear(); "
        "self.model_state.preprocess_state(",
    ),
    "sync-load-overdraws-pool": _newest(
        f"{_MANAGERS}:MambaManager.get_num_blocks_to_allocate",
        "physical_block_cap = 1 + ",
        "physical_block_cap = 1 + "
        "(num_local_computed_tokens < total_computed_tokens < num_tokens) + ",
    ),
    "forced-reset-fails-on-deferred-frees": _newest(
        f"{_SCHEDULER}.reset_prefix_cache",
        "reset_successful = self.kv_cache_manager.reset_prefix_cache()",
        "if reset_running_requests and self.deferred_frees: return False\n"
        "        reset_successful = self.kv_cache_manager.reset_prefix_cache()",
    ),
    "forced-reset-fails-on-load": _newest(
        f"{_SCHEDULER}.reset_prefix_cache",
        "if reset_running_requests and not reset_successful:",
        "if reset_running_requests and not reset_successful and not self.kv_holding_waiting:",
    ),
    "session-resumes-from-wrong-draft": _session_starts_over("self.num_spec_tokens"),
    "session-resumes-past-stop-token": _session_starts_over("session.num_in_flight_tokens"),
    "session-stalls-on-own-blocks": _newest(
        "v1.core.kv_cache_manager:KVCacheManager.allocate_slots",
        "full_sequence_shortfall = 0",
        "full_sequence_shortfall = 0; self.coordinator.remove_skipped_blocks(request.request_id, "
        "request.num_computed_tokens - request.num_in_flight_tokens, request.num_prompt_tokens)",
    ),
}
