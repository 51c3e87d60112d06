"""Faults to plant where a connector is in play, each with the invariant that must name it."""

from conformance.patching.edits import Edit

_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_OURS = "conformance.backends.scripted_connector:ScriptedConnector"

IN_THE_SCHEDULER = {
    "abort-frees-blocks-under-a-load": (
        "slot-count",
        Edit(f"{_SCHEDULER}.finish_requests", "=delay_free_blocks)", "=False)"),
    ),
    "kept-blocks-are-freed-at-once": (
        "slot-count",
        Edit(f"{_SCHEDULER}._free_request", "|= connector_delay_free_blocks", "|= False"),
    ),
    "sent-blocks-are-never-freed": (
        "slot-count",
        Edit(
            f"{_SCHEDULER}._update_from_kv_xfer_finished",
            "kv_connector_output.finished_sending or ()",
            "()",
        ),
    ),
    "failed-load-counts-as-computed": (
        "state-provenance",
        Edit(f"{_SCHEDULER}._handle_failed_recving", "request.num_computed_tokens = 0", "pass"),
    ),
    "request-runs-before-its-load-ends": (
        "state-provenance",
        Edit(
            f"{_SCHEDULER}._handle_blocked_waiting_request",
            "request_id not in self.finished_recving_kv_req_ids",
            "self.finished_recving_kv_req_ids.add(request_id)",
        ),
    ),
    "connector-is-not-told-of-aborts": (
        "finished-id-delivery",
        Edit(
            f"{_SCHEDULER}._connector_finished",
            "self.connector is None",
            "self.connector is None or request.status == RequestStatus.FINISHED_ABORTED",
        ),
    ),
}
IN_A_CONNECTOR = {
    name: ("connector-contract", Edit(f"{_OURS}.{method}", old, new))
    for name, (method, old, new) in {
        "later-load-of-nothing": ("get_num_new_matched_tokens", " and tokens > 0", ""),
        "send-reported-for-ever": ("get_transfer_results", "self._sent, set()", "[self._sent] * 2"),
        "send-never-reported": ("_end_here", "self._sent.add(name)", "pass"),
        "bad-blocks-named-with-several-groups": ("_end_here", "not self._is_one_table", "False"),
    }.items()
}

_NIXL = "distributed.kv_transfer.kv_connector.v1.nixl"
_WORKER = f"{_NIXL}.base_worker:NixlBaseConnectorWorker"
_PULLING = f"{_NIXL}.pull_worker:NixlPullConnectorWorker"
# Each has the cause that it must be given, too.
IN_NIXL = {
    "read-is-never-heard-of": (
        "connector-contract",
        Edit(f"{_PULLING}._get_new_notifs", "notified_req_ids.add(req_id)", "pass"),
        "a send that nothing has disturbed is not reported",
    ),
    "lease-never-runs-out": (
        "connector-contract",
        Edit(f"{_WORKER}._reap_expired_send_leases", "now >= expires", "False"),
        "a send is not reported after every time-out",
    ),
    "no-heartbeat-is-sent": (
        "connector-contract",
        Edit(f"{_WORKER}._send_heartbeats", "metadata.heartbeat_by_engine.items()", "()"),
        "nothing has disturbed the load",
    ),
    "blocks-are-read-past-their-lease": (
        "state-provenance",
        Edit(f"{_PULLING}._is_remote_read_expired", ">= deadline", ">= deadline + 1e9"),
        "connector: a block is copied after the prefill engine has let it go",
    ),
    "partial-hit-loads-the-first-blocks": (
        "state-provenance",
        Edit(f"{_WORKER}._apply_prefix_caching", "[-num_decode_blocks:]", "[:num_decode_blocks]"),
        "connector: a block is copied from one with other state",
    ),
    "failed-copy-counts-as-done": (
        "state-provenance",
        Edit(
            f"{_WORKER}._pop_done_transfers",
            "except Exception as e:",
            f"except Exception as e:\n{' ' * 20}self.nixl_wrapper.release_xfer_handle(handle); "
            "continue",
        ),
        "connector: a block's load has failed",
    ),
    "prompt-is-pulled-again": (
        "progress",
        Edit(
            f"{_NIXL}.pull_scheduler:NixlPullConnectorScheduler.update_state_after_alloc",
            'params["do_remote_prefill"] = False',
            "pass",
        ),
        "nothing but stores and loads is under way",
    ),
    "finished-copy-is-begun-again": (
        "progress",
        Edit(
            f"{_WORKER}._pop_done_transfers",
            "self.nixl_wrapper.release_xfer_handle(handle)",
            "self.nixl_wrapper.transfer(handle); in_progress.append(handle)",
        ),
        "the same blocks are copied between the engines again and again",
    ),
}
