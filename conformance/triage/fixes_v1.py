"""Small changes under which a V1 fixture passes. They tell bugs apart, and are not fit to merge.

Several may be applied together, so each leaves the text that another looks for. A fix that cures
more than its own bug would hide a regression.
"""

from conformance.patching.edits import Edit, Fix

_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_MANAGERS = "v1.core.single_type_kv_cache_manager"
_RUNNER = "v1.worker.gpu.model_runner:GPUModelRunner"
_NIXL = "distributed.kv_transfer.kv_connector.v1.nixl"
_NIXL_WORKER = f"{_NIXL}.base_worker:NixlBaseConnectorWorker"
_PUSH_WORKER = f"{_NIXL}.push_worker:NixlPushConnectorWorker"
_NEWEST = ("0.34.0", "0.35.0", "0.36.0")
_UP_TO_0_35, _SINCE_0_35 = _NEWEST[:2], _NEWEST[1:]


def _fix(function: str, old: str, new: str, on: tuple[str, ...] = _NEWEST) -> Fix:
    return Fix((Edit(function, old, new),), on)


def _session_starts_over(condition: str) -> Edit:
    return Edit(
        f"{_SCHEDULER}._handle_stopped_request",
        "request.spec_token_ids = []",
        f"request.spec_token_ids = []\n        if {condition}: "
        # Its status says that it has ended, and it has not.
        "status, request.status = request.status, RequestStatus.RUNNING; "
        "self._free_request_blocks(request); request.status = status; "
        "request.num_computed_tokens = 0",
    )


def _when_nothing_can_run(statement: str) -> Fix:
    allocated = "has_scheduled_reqs=bool(self.running),\n                )"
    return _fix(
        f"{_SCHEDULER}.schedule",
        allocated,
        f"{allocated}\n                if new_blocks is None and not self.running: {statement}",
    )


def _pooled_output_is_empty(reason: str) -> Fix:
    return _fix(
        "v1.engine.output_processor:OutputProcessor.process_outputs",
        "if pooling_output is None:",
        "if pooling_output is None and req_state.detokenizer is None "
        f"and finish_reason == FinishReason.{reason}: pooling_output = EMPTY_CPU_TENSOR\n"
        "            if pooling_output is None:",
    )


_HIT_IS_GIVEN_UP = _when_nothing_can_run(
    "self.kv_cache_manager.evict_blocks("
    "{block.block_id for group in new_computed_blocks.blocks for block in group})"
)

# They may not load again, or they would hold the same blocks again before this request has run.
_TAKES_OTHERS_BLOCKS = _when_nothing_can_run(
    "[(self._free_request_blocks(other), "
    "vars(other).update(num_computed_tokens=0, prefix_cache_hit_limit=0)) "
    "for other in self.kv_holding_waiting if other is not request and "
    "(other.status != RequestStatus.WAITING_FOR_REMOTE_KVS "
    "or other.request_id in self.finished_recving_kv_req_ids)]"
)
_CHAINED_HIT_WAITS = _fix(
    f"{_MANAGERS}:SingleTypeKVCacheManager.get_num_blocks_to_allocate",
    "num_new_blocks += 1",
    "num_new_blocks += 1 + self.block_pool.num_gpu_blocks * "
    "any(new_computed_blocks[-1] is target for _, target in self._pending_cow_copies)",
    on=("0.34.0",),
)
# Later releases turn the input down.
_INPUT_IS_CUT_SHORT = _fix(
    f"{_SCHEDULER}._update_request_as_session",
    "if update.mm_features:",
    "del update.prompt_token_ids[max(0, self.max_model_len - session.num_tokens - 1) :]\n"
    "        if update.mm_features:",
    on=("0.34.0",),
)
_FREED_STATE_IS_NOT_OFFERED = _fix(
    f"{_MANAGERS}:MambaManager.remove_skipped_blocks",
    'if self.mamba_cache_mode == "align":',
    "self._pending_boundary_state_offloads = "
    "[offer for offer in self._pending_boundary_state_offloads if offer[2].ref_cnt]\n"
    '        if self.mamba_cache_mode == "align":',
    on=("0.34.0",),
)
_WAITS_FOR_OWN_STEP = Fix(
    (
        Edit(
            f"{_SCHEDULER}.schedule",
            "if not self._request_blocks_can_be_freed(preempted_req):",
            "if not self._request_blocks_can_be_freed(preempted_req) or "
            "(preempted_req is request and request.num_in_flight_tokens):",
            otherwise=Edit(
                f"{_SCHEDULER}.schedule",
                "if self.policy == SchedulingPolicy.PRIORITY:",
                "if self.running == [request] and request.num_in_flight_tokens: break\n"
                "                    if self.policy == SchedulingPolicy.PRIORITY:",
            ),
        ),
    ),
    _NEWEST,
)
_WAITS_FOR_PIPELINE = _fix(
    f"{_SCHEDULER}._update_after_schedule",
    "request.num_in_flight_tokens += num_scheduled_token",
    "request.num_in_flight_tokens += num_scheduled_token; request.next_decode_eligible_step = "
    "self.current_step + self.parallel_config.pipeline_parallel_size",
)
_SESSION_KEEPS_ITS_ROW = Fix(
    (
        Edit(
            f"{_SCHEDULER}._update_request_as_session",
            "session.status = RequestStatus.WAITING\n",
            "session.status = RequestStatus.WAITING; session.has_row = True\n",
        ),
        Edit(
            f"{_SCHEDULER}.schedule",
            "self._handle_blocked_waiting_request(request)",
            "self._handle_blocked_waiting_request(request) and (not (seated := [each for each in "
            "self.requests.values() if each.status == RequestStatus.WAITING and "
            "vars(each).get('has_row')]) or request in seated "
            "or num_running + len(seated) < self.max_num_active_reqs)",
        ),
    ),
    _NEWEST,
)
_LOADED_STATE_IS_COUNTED = _fix(
    f"{_MANAGERS}:MambaManager.get_num_blocks_to_allocate",
    "physical_block_cap = 1 + ",
    "physical_block_cap = 1 + (num_local_computed_tokens < total_computed_tokens < num_tokens) + ",
    on=_UP_TO_0_35,
)
_LOADS_A_TOKEN_LESS = _fix(
    f"{_SCHEDULER}.schedule",
    "connector_prefix_cache_hits = num_external_computed_tokens",
    "num_external_computed_tokens -= load_kv_async and "
    "num_new_local_computed_tokens + num_external_computed_tokens == request.num_tokens; "
    "load_kv_async &= num_external_computed_tokens > 0; "
    "connector_prefix_cache_hits = num_external_computed_tokens",
)
_PREFILLS_A_TOKEN_LESS = _fix(
    f"{_NIXL}.base_scheduler:NixlBaseConnectorScheduler._prefill_backoff",
    "1 if self._has_mamba",
    "1 if self.vllm_config.model_config.attention_chunk_size or self._has_mamba",
)
_LARGE_IMAGE_IS_SPLIT = _fix(
    f"{_SCHEDULER}._try_schedule_encoder_inputs",
    "self.scheduler_config.disable_chunked_mm_input",
    "self.scheduler_config.disable_chunked_mm_input and not any("
    "0 < most < num_encoder_tokens + shift_computed_tokens for most in "
    "(self.scheduler_config.long_prefill_token_threshold, self.max_num_scheduled_tokens))",
)
_NO_ATTENTION_IS_NEEDED = _fix(
    f"{_NIXL_WORKER}._build_fa_remote",
    "i for i, t in enumerate(self._group_spec_types) if _is_attention_spec(t)",
    "(i for i, t in enumerate(self._group_spec_types) if _is_attention_spec(t)), 0",
    on=_UP_TO_0_35,
)
# Both engines give up, each a little before the default time-out.
_PUSH_IS_GIVEN_UP = Fix(
    (
        Edit(
            f"{_PUSH_WORKER}._do_send_reg_notif",
            "engine_id = reg_data[",
            "reg_data['due'] = time.perf_counter() + 470; engine_id = reg_data[",
        ),
        Edit(
            f"{_PUSH_WORKER}._push_writer_loop",
            "if self._push_finished_blocks:",
            "self._pending_d_registrations = {name: data for name, data in "
            "self._pending_d_registrations.items() if data['due'] > time.perf_counter()}\n"
            "            if self._push_finished_blocks:",
        ),
        Edit(
            f"{_PUSH_WORKER}.get_transfer_results",
            "results = super().get_transfer_results()",
            "now = time.perf_counter(); "
            "[self._failed_recv_reqs.put(name) for name, meta in self._recving_metadata.items() "
            "if any(meta.local_block_ids) and "
            "vars(self).setdefault(f'due {name}', now + 475) < now]; "
            "results = super().get_transfer_results()",
        ),
    ),
    _NEWEST,
)

FIXES = {
    "resume-from-unwritten-state": _fix(
        f"{_SCHEDULER}.schedule",
        "req_to_new_blocks.pop(preempted_req_id)",
        "req_to_new_blocks.pop(preempted_req_id); self.kv_cache_manager.evict_blocks("
        "{block.block_id for group in self.kv_cache_manager.get_blocks(preempted_req_id).blocks "
        "for block in group[preempted_req.num_computed_tokens // self.block_size :]})",
    ),
    "victims-block-is-zeroed-under-a-load": _fix(
        f"{_SCHEDULER}.schedule",
        "scheduled_running_reqs.remove(preempted_req)",
        "scheduled_running_reqs.remove(preempted_req); "
        "[each.new_block_ids.remove(block.block_id) for each, group in zip("
        "self.kv_cache_manager.coordinator.single_type_managers, "
        "req_to_new_blocks[preempted_req_id].blocks) "
        "for block in group if block.block_id in each.new_block_ids]",
    ),
    "chained-block-copy-reads-zeros": _CHAINED_HIT_WAITS._replace(tested_on=("0.35.0",)),
    "chained-block-copy-in-one-burst": _CHAINED_HIT_WAITS,
    "partial-hit-copies-block-being-computed": _fix(
        f"{_MANAGERS}:SingleTypeKVCacheManager.get_num_blocks_to_allocate",
        "num_new_blocks += 1",
        "num_new_blocks += 1 + self.block_pool.num_gpu_blocks * "
        "(new_computed_blocks[-1].block_id in self.new_block_ids)",
        on=_UP_TO_0_35,
    ),
    "checkpoint-inside-conv-window-raises": _fix(
        "model_executor.layers.mamba.mamba_mixer2:MambaMixer2.get_cache_checkpoint_alignment",
        "return 1",
        "return self.conv_kernel_size",
        on=_SINCE_0_35,
    ),
    "checkpoint-overwrites-last-state": _fix(
        f"{_MANAGERS}:MambaManager._needs_internal_checkpoint",
        "and query_end >= prefill_end",
        "",
        on=_UP_TO_0_35,
    ),
    "forced-reset-fails-on-session": _fix(
        f"{_SCHEDULER}.reset_prefix_cache",
        "while self.running:",
        "for session in [each for each in self.kv_holding_waiting if each.resumable "
        "and each.status != RequestStatus.WAITING_FOR_REMOTE_KVS]: "
        "self._free_request_blocks(session); session.num_computed_tokens = 0\n"
        "            while self.running:",
    ),
    "parallel-sampling-abort-keeps-parent": _fix(
        "v1.engine.output_processor:OutputProcessor.abort_requests",
        "request_ids_to_abort.append(request_id)",
        "request_ids_to_abort.append(request_id); req_state.parent_req and "
        "self.parent_requests.pop(req_state.parent_req.request_id, None)",
    ),
    "partial-hit-never-fits": _HIT_IS_GIVEN_UP,
    "partial-hit-never-fits-after-preemption": _HIT_IS_GIVEN_UP._replace(tested_on=_SINCE_0_35),
    "partial-hit-never-fits-after-load": _when_nothing_can_run(
        "any(request_id in vars(each).get('_partial_hit_reqs', ()) "
        "for each in self.kv_cache_manager.coordinator.single_type_managers) and "
        "(self._free_request_blocks(request), "
        "vars(request).update(num_computed_tokens=0, prefix_cache_hit_limit=0))"
    )._replace(tested_on=_UP_TO_0_35),
    "partial-hit-never-fits-alone": _HIT_IS_GIVEN_UP._replace(tested_on=("0.34.0",)),
    "async-prefill-preempts-itself": _WAITS_FOR_OWN_STEP._replace(tested_on=("0.34.0",)),
    "async-prefill-preempts-itself-mamba2": _WAITS_FOR_OWN_STEP,
    "pipeline-runs-drafts-alone": _WAITS_FOR_PIPELINE,
    "pipeline-drafts-kill-session": _WAITS_FOR_PIPELINE,
    "sessions-deadlock-on-held-blocks": _TAKES_OTHERS_BLOCKS,
    "loaded-requests-deadlock": _TAKES_OTHERS_BLOCKS._replace(tested_on=_UP_TO_0_35),
    "loaded-requests-deadlock-by-priority": _TAKES_OTHERS_BLOCKS,
    "long-hit-reserves-no-window": _fix(
        f"{_MANAGERS}:SingleTypeKVCacheManager.get_num_blocks_to_allocate",
        "num_required_blocks = min(",
        "skipped = self.get_num_skipped_tokens(total_computed_tokens) // self.block_size; "
        "num_required_blocks -= skipped; num_required_blocks = skipped + min(",
    ),
    "loaded-token-falls-behind": _fix(
        f"{_SCHEDULER}.schedule",
        "self._holds_kv_blocks(request_to_skip)",
        "self._holds_kv_blocks(request_to_skip) or from_queue is self.kv_holding_waiting",
    ),
    "load-takes-sessions-row": _SESSION_KEEPS_ITS_ROW,
    "load-takes-sessions-row-sim": _SESSION_KEEPS_ITS_ROW,
    "partial-hit-caches-stale-state": _fix(
        f"{_SCHEDULER}._mamba_block_aligned_split",
        "if start % block_size != 0 and not use_internal_checkpoint",
        "if start % block_size != 0",
        on=("0.34.0",),
    ),
    "offload-stores-zeroed-block": _fix(
        f"{_RUNNER}.execute_model",
        "self.finish_requests(scheduler_output)",
        "self.kv_connector.kv_connector.handle_preemptions(scheduler_output.kv_connector_metadata)"
        "; self.finish_requests(scheduler_output)",
        on=_UP_TO_0_35,
    ),
    "offload-stores-reused-state-block": _FREED_STATE_IS_NOT_OFFERED,
    "unchunked-image-never-scheduled": _fix(
        f"{_SCHEDULER}.schedule",
        "and num_new_tokens < request.num_tokens - num_computed_tokens",
        "and num_new_tokens < request.num_tokens - num_computed_tokens "
        "and not self.need_mamba_block_aligned_split",
        on=_SINCE_0_35,
    ),
    "unsplit-image-outgrows-chunk": _LARGE_IMAGE_IS_SPLIT,
    "unsplit-image-outgrows-scheduled-tokens": _LARGE_IMAGE_IS_SPLIT,
    "aborting-pause-kills-pooling": _pooled_output_is_empty("ABORT"),
    "failed-load-kills-pooling": _pooled_output_is_empty("ERROR"),
    "padded-prompt-keeps-its-drafts": _fix(
        f"{_SCHEDULER}.schedule",
        "and not prefill_scheduled",
        "and not prefill_scheduled and (num_computed_tokens > 0 or not self.has_mamba_layers)",
    ),
    "unchunked-pooling-loses-vectors": _fix(
        "model_executor.layers.pooler.tokwise.methods:AllPool.forward",
        "if not self.enable_chunked_prefill:",
        "if False:",
        on=_SINCE_0_35,
    ),
    "sync-load-misses-state-copy": _fix(
        f"{_RUNNER}.execute_model",
        "self.model_state.preprocess_state(",
        "self.kv_connector.pre_forward(scheduler_output); "
        "scheduler_output.kv_connector_metadata.load_jobs.clear(); "
        "self.model_state.preprocess_state(",
        on=_UP_TO_0_35,
    ),
    "sync-load-overdraws-pool": _LOADED_STATE_IS_COUNTED,
    "sync-load-overdraws-pool-scripted": _LOADED_STATE_IS_COUNTED,
    "forced-reset-fails-on-deferred-frees": _fix(
        f"{_SCHEDULER}.reset_prefix_cache",
        "reset_successful = self.kv_cache_manager.reset_prefix_cache()",
        "if reset_running_requests and self.deferred_frees: return False\n"
        "        reset_successful = self.kv_cache_manager.reset_prefix_cache()",
    ),
    "forced-reset-fails-on-load": _fix(
        f"{_SCHEDULER}.reset_prefix_cache",
        "if reset_running_requests and not reset_successful:",
        "if reset_running_requests and not reset_successful and not self.kv_holding_waiting "
        "and not (self.connector and self.connector.has_pending_push_work()) "
        "and not any(request.is_finished() for request in self.requests.values()):",
    ),
    # A step in flight may have accepted drafts too.
    "session-resumes-from-wrong-draft": Fix(
        (
            Edit(
                f"{_SCHEDULER}._update_request_with_output",
                "stopped = False",
                "stopped = False; request.took_drafts = len(new_token_ids) > 1",
            ),
            _session_starts_over(
                "request.num_in_flight_tokens or vars(request).get('took_drafts')"
            ),
        ),
        _NEWEST,
    ),
    "session-resumes-from-wrong-column": Fix(
        (
            _session_starts_over(
                "self.cache_config.enable_prefix_caching and self.num_spec_tokens + "
                "(request.num_computed_tokens - 1) % self.block_size >= self.block_size"
            ),
        ),
        _NEWEST,
    ),
    "session-resumes-past-stop-token": Fix(
        (_session_starts_over("request.num_in_flight_tokens"),), _NEWEST
    ),
    "session-stalls-on-own-blocks": _fix(
        "v1.core.kv_cache_manager:KVCacheManager.allocate_slots",
        "full_num_tokens = min(",
        "self.coordinator.remove_skipped_blocks(request.request_id, request.num_computed_tokens - "
        "request.num_in_flight_tokens, request.num_prompt_tokens); full_num_tokens = min(",
    ),
    "session-stalls-on-draft-blocks": _when_nothing_can_run(
        "self._free_request_blocks(request); request.num_computed_tokens = 0"
    ),
    "priority-tie-preempts-the-oldest": _fix(
        f"{_SCHEDULER}.schedule",
        "(r.priority, r.arrival_time)",
        "(r.priority, r.arrival_time, r.request_id)",
    ),
    "failed-sync-load-is-not-taken-back": _fix(
        f"{_SCHEDULER}.update_from_output",
        "error_req_ids = set(",
        "for spoilt in [each for each in self.running if self.recompute_kv_load_failures "
        "and each.request_id in failed_kv_load_req_ids]: "
        "self.kv_cache_manager.evict_blocks(set(self.kv_cache_manager.get_block_ids("
        "spoilt.request_id)[0][spoilt.num_computed_tokens // self.block_size :]) - {0}); "
        "self.running.remove(spoilt); self._preempt_request(spoilt, 0.0, drop_stale_output=True)\n"
        "        error_req_ids = set(",
        on=_UP_TO_0_35,
    ),
    "failed-load-stays-cached-after-abort": _fix(
        f"{_SCHEDULER}._handle_invalid_blocks",
        "should_fail = not",
        "self.kv_cache_manager.evict_blocks(invalid_block_ids.difference("
        "*(self.kv_cache_manager.get_block_ids(each.request_id)[0] for each in self.running))); "
        "should_fail = not",
    ),
    "failed-block-resumes-without-state": _fix(
        f"{_SCHEDULER}._update_requests_with_invalid_blocks",
        "tokens = idx * self.block_size",
        "tokens = idx * self.block_size * (not self.has_mamba_layers)",
    ),
    "load-never-fits-beside-draft-reserve": _fix(
        f"{_SCHEDULER}.schedule",
        "self._spec_decode_step_blocks",
        "self._spec_decode_step_blocks * bool(self.running or self.kv_holding_waiting)",
    ),
    "whole-load-loses-window-edge": _LOADS_A_TOKEN_LESS,
    "whole-load-loses-attention-chunk": _LOADS_A_TOKEN_LESS,
    "reported-partial-hit-raises": _fix(
        "v1.core.block_pool:BlockPool.emit_cached_block_events",
        "for i in range(num_cached_blocks):",
        "for i in range(num_cached_blocks := min(num_cached_blocks, len(block_hashes))):",
        on=("0.26.0", *_NEWEST),
    ),
    "nixl-dies-at-chunk-end": _PREFILLS_A_TOKEN_LESS._replace(tested_on=_UP_TO_0_35),
    "nixl-dies-at-chunk-end-push": _PREFILLS_A_TOKEN_LESS,
    "longest-pooled-prompt-stalls": _fix(
        f"{_SCHEDULER}.schedule",
        "- self.num_sampled_tokens_per_step,",
        "- self.num_sampled_tokens_per_step * (request.pooling_params is None),",
        on=("0.28.0",),
    ),
    "offload-reset-stores-stale-window": _fix(
        "distributed.kv_transfer.kv_connector.v1.offloading.scheduler:"
        "OffloadingConnectorScheduler._update_req_states",
        "for j in range(start, end):",
        "for j in range(end):",
        on=_UP_TO_0_35,
    ),
    "nixl-fails-without-attention": _NO_ATTENTION_IS_NEEDED,
    "nixl-fails-without-attention-push": _NO_ATTENTION_IS_NEEDED,
    "push-load-is-never-given-up": _PUSH_IS_GIVEN_UP,
    "push-heartbeat-renews-nothing": _fix(
        f"{_NIXL_WORKER}._handle_heartbeat",
        'payload.split(","):',
        "[each for each in self._reqs_to_send if {each, each[:-9]} & set(payload.split(','))]:",
    ),
    "push-keeps-record-of-abort": _fix(
        f"{_PUSH_WORKER}.start_load_kv",
        "self._recving_metadata[req_id] = meta",
        "if meta.local_block_ids: self._recving_metadata[req_id] = meta",
    ),
    "pull-holds-back-first-release": _fix(
        f"{_NIXL_WORKER}._background_nixl_handshake",
        "self._ready_requests.put(entry)",
        "(self._ready_requests.put(entry) if any(entry[1].local_block_ids) "
        "else self._read_blocks_for_req(*entry))",
    ),
    # It would take an answer to each heartbeat to do better.
    "pull-reads-blocks-after-lost-lease": _fix(
        f"{_NIXL_WORKER}._record_heartbeat_sent",
        "max(lease, now + extension)",
        "lease",
        on=_SINCE_0_35,
    ),
    "pull-ignores-the-lease": Fix(
        (
            Edit(
                f"{_NIXL}.pull_scheduler:NixlPullConnectorScheduler.request_finished",
                "blocks_expiry_time = None",
                "blocks_expiry_time = time.perf_counter() + self._kv_lease_duration",
            ),
            Edit(
                f"{_NIXL_WORKER}.get_transfer_results",
                "failed_recv_reqs: set[ReqId] = set()",
                "failed_recv_reqs = {name for name, meta in self._recving_metadata.items() "
                "if name in done_recving and any(meta.local_block_ids) "
                "and (meta.remote.blocks_expiry_time or 1e18) <= time.perf_counter()}",
            ),
        ),
        ("0.34.0",),
    ),
    "push-writes-from-freed-blocks": Fix(
        (
            Edit(
                f"{_NIXL_WORKER}._reap_expired_send_leases",
                "now >= expires",
                "now >= expires and not vars(self).get('_sending_transfers', {}).get(req_id)",
            ),
            Edit(
                f"{_PUSH_WORKER}._do_start_push_kv",
                "if not local_block_ids:",
                "if not local_block_ids or request_id not in self._reqs_to_process:",
            ),
        ),
        ("0.34.0",),
    ),
    "lazy-offload-copies-for-ever": _fix(
        "v1.simple_kv_offload.manager:SimpleCPUOffloadScheduler._prepare_lazy_store_specs",
        "covered >= self._target_free",
        "covered >= min(self._target_free, cpu_pool.num_gpu_blocks // 2)",
    ),
    "ended-session-keeps-adapter-busy": _fix(
        "v1.engine.output_processor:OutputProcessor._update_streaming_request_state",
        "self._finish_request(req_state)",
        "self._finish_request(req_state); "
        "self.lora_states.request_finished(req_state.request_id, req_state.lora_name)",
    ),
    "session-outgrows-block-table": _INPUT_IS_CUT_SHORT,
    "session-outgrows-model-length": _INPUT_IS_CUT_SHORT,
    "session-outgrows-token-budget": _INPUT_IS_CUT_SHORT,
}
