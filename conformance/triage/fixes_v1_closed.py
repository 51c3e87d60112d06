"""Changes like those of fixes_v1, for the bugs that only releases before the newest three have."""

from conformance.patching.edits import Edit, Fix

_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_OUTPUTS = "v1.engine.output_processor"
_TESTED_ON = ("0.28.0",)


def _after(function: str, text: str, more: str) -> Edit:
    return Edit(function, text, text + more)


def _fix(*edits: Edit) -> Fix:
    return Fix(edits, _TESTED_ON)


_SESSION_TAKES_NEW_LIMIT = _fix(
    _after(
        f"{_SCHEDULER}._update_request_as_session",
        "session.sampling_params = update.sampling_params",
        "; session.max_tokens = update.max_tokens",
    )
)
_NEXT_HELD_BACK = (
    "; self.output = self.held_back.pop(0) if vars(self).get('held_back') else None"
    "; self.output and self.ready.set()"
)

FIXES = {
    "abort-of-all-leaves-session-open": _fix(
        _after(
            f"{_OUTPUTS}:OutputProcessor.process_outputs",
            "stop_reason = engine_core_output.stop_reason",
            "; req_state.streaming_input &= finish_reason != FinishReason.ABORT",
        )
    ),
    "long-prefill-keeps-old-states": _fix(
        Edit(
            "v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager._remove_blocks_in_range",
            "if blocks[i] == self._null_block:",
            "if blocks[i].is_null and isinstance(self, MambaManager): continue\n"
            "            if blocks[i] == self._null_block:",
        )
    ),
    "min-tokens-outlasts-model-length": _fix(
        _after(
            "v1.core.sched.utils:check_stop",
            "request.num_output_tokens < sampling_params.min_tokens",
            " and request.num_tokens < max_model_len",
        )
    ),
    # Later releases refuse such a pool. Here it gets the block that it lacks, so the trace runs.
    "null-block-counted-as-usable": _fix(
        _after(
            "v1.core.kv_cache_utils:get_kv_cache_configs",
            "bytes_per_block = _pool_bytes_per_block(vllm_config, groups)",
            "; vllm_config.cache_config.num_gpu_blocks_override += (override - 1) * "
            "bytes_per_block < _max_memory_usage_bytes_from_groups(vllm_config, groups)",
        )
    ),
    "pooling-fails-with-stream-interval": _fix(
        _after(
            f"{_OUTPUTS}:RequestState.make_request_output",
            "if self.stream_interval > 1",
            " and pooling_output is None",
        )
    ),
    "resumed-session-overflows-rows": _fix(
        _after(
            f"{_SCHEDULER}._update_request_as_session",
            "session.arrival_time = update.arrival_time",
            "; session.has_row = True",
        ),
        _after(
            f"{_SCHEDULER}.schedule",
            "not self._try_promote_blocked_waiting_request(request)",
            " or (seated := [each for each in self.requests.values() "
            "if each.status == RequestStatus.WAITING and 'has_row' in vars(each)]) "
            "and request not in seated and num_running + len(seated) >= self.max_num_running_reqs",
        ),
    ),
    "session-keeps-first-max-tokens": _SESSION_TAKES_NEW_LIMIT,
    "session-keeps-stale-block-hash": _fix(
        _after(
            f"{_SCHEDULER}._update_request_as_session",
            "session._output_token_ids.clear()",
            "; session.block_hashes.clear()",
        )
    ),
    "session-overruns-lower-max-tokens": _SESSION_TAKES_NEW_LIMIT,
    "session-takes-stale-output": _fix(
        _after(
            f"{_SCHEDULER}.schedule",
            "request = self.running[req_index]",
            "\n            if request.resumable and request.num_output_placeholders: "
            "req_index += 1; continue",
        )
    ),
    "slow-reader-merges-answers": _fix(
        Edit(
            f"{_OUTPUTS}:RequestOutputCollector.put",
            "self.output.add(output, aggregate=self.aggregate)",
            "if vars(self).get('held_back') or any(o.finish_reason for o in self.output.outputs): "
            "return vars(self).setdefault('held_back', []).append(output)\n"
            "            self.output.add(output, aggregate=self.aggregate)",
        ),
        _after(f"{_OUTPUTS}:RequestOutputCollector.get", "self.ready.clear()", _NEXT_HELD_BACK),
        _after(
            f"{_OUTPUTS}:RequestOutputCollector.get_nowait", "self.ready.clear()", _NEXT_HELD_BACK
        ),
    ),
}
