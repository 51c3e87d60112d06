"""How faults are spelled in releases before the newest, where the catalog's edit does not fit."""

from conformance.patching.edits import Edit
from tests.faults.reported import aligned_again_before

_SCHEDULE = "v1.core.sched.scheduler:Scheduler.schedule"
_MANAGERS = "v1.core.single_type_kv_cache_manager"
_SKIPPED = f"{_MANAGERS}:SlidingWindowManager.get_num_skipped_tokens"
_OFFLOADING = "distributed.kv_transfer.kv_connector.v1.offloading"
_HOST = "v1.kv_offload.cpu.manager:CPUOffloadingManager"


def _edit(function, old, new):
    return (Edit(function, old, new),)


_UP_TO_0_35 = {
    "hit-on-state-being-written": _edit(
        f"{_MANAGERS}:MambaManager.get_num_blocks_to_allocate",
        "in self.cached_blocks_this_step",
        "in ()",
    ),
    "null-block-counted-as-usable": _edit(
        "v1.core.kv_cache_planning:get_kv_cache_configs", "avail_mem - ", "avail_mem - 0 * "
    ),
    "stores-never-awaited": _edit(
        f"{_OFFLOADING}.worker:OffloadingConnectorWorker.handle_preemptions",
        "self.worker.wait(kv_connector_metadata.jobs_to_flush)",
        "pass",
    ),
    "last-adapter-slot-never-used": _edit(
        _SCHEDULE, "len(scheduled_loras) == self.lora", "len(scheduled_loras) + 1 == self.lora"
    ),
    "worker-keeps-evicted-image": _edit(
        "v1.core.encoder_cache_manager:EncoderCacheManager.can_allocate",
        "self.freed.append(mm_hash)",
        "pass",
    ),
    "failed-store-is-used": _edit(f"{_HOST}._complete_store", "if success:", "if True:"),
    "long_prefill_token_threshold": _edit(
        _SCHEDULE, "num_eligible_reqs > 1", "num_eligible_reqs > 2"
    ),
    "report 40707": aligned_again_before("_reserve_prefill_lookahead"),
}
_UP_TO_0_34 = {
    "connector-keeps-request": _edit(
        f"{_OFFLOADING}.scheduler:OffloadingConnectorScheduler._build_connector_meta",
        "del self._req_status[req_id]",
        "pass",
    ),
    "window-freed-a-token-early": _edit(_SKIPPED, "sliding_window + 1 -", "sliding_window + 2 -"),
    "window-never-freed": _edit(_SKIPPED, "self.extra_retained_tokens,", "num_computed_tokens,"),
    "mask-is-a-token-behind": _edit(
        "v1.core.sched.async_scheduler:AsyncScheduler._update_after_schedule",
        "and request.num_output_placeholders > 0",
        "and False",
    ),
    "failed-store-is-used": _edit(f"{_HOST}.complete_store", "if success:", "if True:"),
    "needless-preemption": _edit(
        "v1.core.kv_cache_manager:KVCacheManager.allocate_slots",
        "required_blocks > available_blocks",
        "required_blocks + (required_blocks == 1) > available_blocks",
    ),
    "step-past-the-end": _edit(
        _SCHEDULE, "and request.num_computed_tokens + 2 -", "and request.num_computed_tokens -"
    ),
    "head-costs-a-block": _edit(
        "v1.kv_cache_interface:get_mamba_prefill_checkpoint_position",
        "max(1, num_hash_lookahead_tokens)",
        "(1 + 16 * num_hash_lookahead_tokens)",
    ),
}
EARLIER_EDITS = {
    name: [spellings[name] for spellings in (_UP_TO_0_35, _UP_TO_0_34) if name in spellings]
    for name in _UP_TO_0_35 | _UP_TO_0_34
}
