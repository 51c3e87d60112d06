"""Faults to plant in data parallelism, and in the copies of a sparse model's caches."""

from conformance.patching.edits import Edit

_CORE = "v1.engine.core:DPEngineCoreProc"
_CLIENT = "v1.engine.core_client:DPLBAsyncMPClient"
_AGREEMENT = "rank-agreement"

RANK_FAULTS = {
    # As in https://github.com/vllm-project/vllm/issues/44601
    "idle-rank-skips-its-pass": (
        _AGREEMENT,
        Edit(f"{_CORE}.run_busy_loop", "self.execute_dummy_batch()", "pass"),
    ),
    "wave-goes-on": (
        _AGREEMENT,
        Edit(f"{_CORE}._has_global_unfinished_reqs", "return has_unfinished", "return True"),
    ),
    "balancer-never-counts-down": (
        _AGREEMENT,
        Edit(f"{_CLIENT}.process_engine_outputs", "-= 1", "-= 0"),
    ),
    "asked-rank-is-ignored": (
        _AGREEMENT,
        Edit(f"{_CLIENT}.get_core_engine_for_request", "request.data_parallel_rank", "None"),
    ),
    "pause-reaches-one-rank": (
        _AGREEMENT,
        Edit(
            f"{_CLIENT}.call_utility_async",
            "(await self.call_utility_all_async(method, *args))[0]",
            "await self._call_utility_async(method, *args, engine=self.core_engine)",
        ),
    ),
    "reset-trusts-any-rank": (
        _AGREEMENT,
        Edit("v1.engine.core_client:AsyncMPClient.reset_prefix_cache_async", "all(", "any("),
    ),
    "abort-goes-to-the-first-rank": (
        "request-records",
        Edit(f"{_CLIENT}._abort_requests", "request_ids, engine)", "request_ids)"),
    ),
    "indexer-is-not-sent": (
        "no-crash",
        Edit(
            "distributed.kv_transfer.kv_connector.v1.nixl.connector"
            ":NixlBaseConnector.register_kv_caches",
            "register_kv_caches(kv_caches)",
            "register_kv_caches({n: c for n, c in kv_caches.items() if 'indexer' not in n})",
        ),
    ),
}
