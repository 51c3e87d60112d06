"""One-line regressions, each with the signature of one of the ten bugs that fire most."""

from typing import NamedTuple

from conformance.patching.edits import Edit

RELEASE = "0.35.0"  # on which each is known to fire
_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_OFFLOADS = {"enable_prefix_caching": True, "kv_offloading_size": 0.00025}
_DRAFTS = {
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
}
_FREES_VICTIM = f"{_SCHEDULER}._preempt_request", "self._free_request_blocks(request)"
_ROLLS_BACK = f"{_SCHEDULER}._handle_stopped_request", "num_computed_tokens = safe_frontier"
_RESUMES = f"{_SCHEDULER}._update_request_as_session", "num_waiting_for_streaming_input -= 1"


class Lookalike(NamedTuple):
    edit: Edit
    pinned: dict  # keeps a short search where both it and the real bug can fire


# By the fixture that each resembles.
LOOKALIKES = {
    "parallel-sampling-abort-keeps-parent": Lookalike(
        Edit(
            "v1.engine.output_processor:OutputProcessor._finish_request",
            "self.parent_requests.pop(parent_req.request_id, None)",
            "self.parent_requests.pop(req_id, None)",
        ),
        {},
    ),
    "sync-load-overdraws-pool": Lookalike(
        Edit(
            "v1.core.kv_cache_manager:KVCacheManager.allocate_slots",
            "deficit = required_blocks - available_blocks",
            "deficit = required_blocks - available_blocks - 1",
        ),
        {},
    ),
    "forced-reset-fails-on-session": Lookalike(
        Edit(*_FREES_VICTIM, "drop_stale_output or self._free_request_blocks(request)"), {}
    ),
    "forced-reset-fails-on-deferred-frees": Lookalike(
        Edit(
            *_FREES_VICTIM,
            "(drop_stale_output and self.connector) or self._free_request_blocks(request)",
        ),
        {**_OFFLOADS, "async_scheduling": True},
    ),
    "forced-reset-fails-on-load": Lookalike(
        Edit(
            f"{_SCHEDULER}.reset_prefix_cache",
            "reset_successful = self.kv_cache_manager.reset_prefix_cache()",
            "reset_successful = self.kv_cache_manager.reset_prefix_cache(); "
            "reset_running_requests |= any(r.status.name.endswith('KVS') "
            "for r in self.requests.values())",
        ),
        _OFFLOADS,
    ),
    "session-resumes-from-wrong-draft": Lookalike(
        Edit(
            *_ROLLS_BACK,
            "num_computed_tokens = safe_frontier - "
            "(safe_frontier > 9 and self.num_spec_tokens > 0)",
        ),
        {**_DRAFTS, "async_scheduling": False},
    ),
    "session-resumes-past-stop-token": Lookalike(
        Edit(
            *_ROLLS_BACK,
            "num_computed_tokens = safe_frontier - (safe_frontier > 9)",
        ),
        {"async_scheduling": True},
    ),
    "checkpoint-overwrites-last-state": Lookalike(
        Edit(
            "v1.core.single_type_kv_cache_manager:MambaManager._needs_internal_checkpoint",
            "and checkpoint_idx >= 0",
            "and checkpoint_idx < 0",
        ),
        {**_DRAFTS, "enable_prefix_caching": True},
    ),
    "session-stalls-on-own-blocks": Lookalike(
        Edit(*_RESUMES, "num_waiting_for_streaming_input -= 0"), {}
    ),
    "sessions-deadlock-on-held-blocks": Lookalike(
        Edit(
            *_RESUMES,
            "num_waiting_for_streaming_input -= self.num_waiting_for_streaming_input == 1",
        ),
        {"max_num_seqs": 4},
    ),
}
