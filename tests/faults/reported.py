"""Bugs from vLLM's tracker, put back in memory, as each report tells it."""

from typing import NamedTuple

from conformance.patching.edits import Edit

_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_SCRIPTED = "conformance.backends.scripted_connector:ScriptedConnector"
_POOLING = "v1.worker.gpu.pool.pooling_runner:PoolingRunner"


class Reported(NamedTuple):
    what: str
    invariants: tuple[str, ...]  # any of which may name it
    edits: tuple[Edit, ...]


SIMPLE_OFFLOADER = {
    "kv_connector": "SimpleCPUOffloadConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 400_000},
}


def aligned_again_before(call):
    """Edits that align a chunk once more, after the encoder's cache has capped it."""

    def edit(start, indent):
        old = f"num_new_tokens = self.{call}(\n{' ' * indent}    request, {start}"
        aligning = (
            "if self.need_mamba_block_aligned_split and request.has_encoder_inputs: "
            "num_new_tokens = self._mamba_block_aligned_split("
            f"request, num_new_tokens, {start} - request.num_computed_tokens)"
        )
        return Edit(f"{_SCHEDULER}.schedule", old, f"{aligning}\n{' ' * indent}{old}")

    return edit("request.num_computed_tokens", 12), edit("num_computed_tokens", 20)


REPORTED = {
    "51113": Reported(
        "with MTP, a chunk ends inside a block, and that state is cached as the block's",
        ("state-provenance",),
        (
            Edit(
                f"{_SCHEDULER}._mamba_block_aligned_split",
                "if start >= prefill_end:",
                "if start >= prefill_end or self.num_lookahead_tokens and start >= "
                "(request.num_tokens // self.cache_config.block_size - 1) "
                "* self.cache_config.block_size:",
            ),
        ),
    ),
    "46066": Reported(
        "a stale step's rejected drafts are taken from a request that resumed after a reset",
        ("no-crash", "request-records", "progress", "state-provenance"),
        (
            Edit(
                f"{_SCHEDULER}.update_from_output",
                "if output_is_stale and request.drop_stale_output:",
                "if output_is_stale and request.drop_stale_output:\n"
                "                drafts = "
                "scheduler_output.scheduled_spec_decode_tokens.get(req_id)\n"
                "                if drafts and request.num_output_placeholders > 0: "
                "request.num_output_placeholders -= "
                "len(drafts) + 1 - len(sampled_token_ids[req_indices[req_id]])",
            ),
        ),
    ),
    "39562": Reported(
        "fewer drafts than in the last step trip an assertion in the Mamba manager",
        ("no-crash",),
        (
            Edit(
                "v1.core.single_type_kv_cache_manager:MambaManager.allocate_new_blocks",
                "partial_hit = self._partial_hit_reqs.get(request_id)",
                "assert num_required_blocks >= len(req_blocks) or not self.num_speculative_blocks; "
                "partial_hit = self._partial_hit_reqs.get(request_id)",
            ),
        ),
    ),
    "51565": Reported(
        "a first chunk of one token runs as a decode, on the state of the block's last owner",
        ("output-isolation",),
        (
            Edit(
                "v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder.build",
                "if m.is_prefilling is not None:",
                "if False:",
            ),
        ),
    ),
    "55800": Reported(
        "a windowed layer's need is counted by the whole prompt, which is never admitted",
        ("progress",),
        (
            Edit(
                "v1.core.single_type_kv_cache_manager:"
                "SingleTypeKVCacheManager.get_num_blocks_to_allocate",
                "if apply_admission_cap and",
                "if False and",
            ),
        ),
    ),
    "40707": Reported(
        "a chunk is capped for the encoder's cache, and then rounded down to nothing",
        ("progress",),
        aligned_again_before("_clip_prefill_chunk_end"),
    ),
    "45012": Reported(
        "a grammar that fails to compile leaves its request waiting for ever",
        ("progress",),
        (
            Edit(
                f"{_SCHEDULER}.update_from_output",
                "request_errors = self.grammar_compile_error_reqs",
                "request_errors = {}",
            ),
        ),
    ),
    # The report is of the older runner. This gives the newer one the same fault.
    "55192": Reported(
        "a preempted pooling request keeps its earlier chunks, and returns them twice",
        ("request-records",),
        (
            Edit(f"{_POOLING}.remove_request", "state.clean()", "pass"),
            Edit(
                f"{_POOLING}.add_request",
                "= PoolingStates()",
                "= pooling_params.extra_kwargs.setdefault('kept', PoolingStates())",
            ),
            Edit(
                f"{_POOLING}.add_request",
                "task = pooling_params.task",
                "task = pooling_params.task; "
                "pooling_params.extra_kwargs = pooling_params.extra_kwargs or {}",
            ),
        ),
    ),
    "53861": Reported(
        "a session's answers are merged while its client is not reading",
        ("request-records",),
        (
            Edit(
                "v1.engine.output_processor:StreamingInputOutputCollector.put",
                "self._backlog and not _is_chunk_boundary(self._backlog[-1])",
                "self._backlog",
            ),
        ),
    ),
    "48245": Reported(
        "output in flight reaches a request that was preempted and resumed",
        ("no-crash", "request-records", "state-provenance"),
        (
            Edit(
                f"{_SCHEDULER}._preempt_request",
                "= request.num_in_flight_tokens",
                "= request.num_in_flight_tokens * drop_stale_output",
            ),
        ),
    ),
    # The report's block is a windowed one. Here any store lists its first block twice.
    "42571": Reported(
        "a block that is listed twice in one store goes on the free list twice",
        ("single-free", "slot-count"),
        (
            Edit(
                "v1.simple_kv_offload.manager:SimpleCPUOffloadScheduler._process_store_completion",
                "blocks[bid] for bid in gpu_block_ids)",
                "blocks[bid] for bid in (*gpu_block_ids, *gpu_block_ids[:1]))",
            ),
        ),
    ),
    "41951": Reported(
        "a preempted request loses its place among equal priorities",
        ("fair-scheduling",),
        (
            Edit(
                f"{_SCHEDULER}._preempt_request",
                "request.num_preemptions += 1",
                "request.num_preemptions += 1; request.arrival_time = time.time()",
            ),
        ),
    ),
    # The report is of a connector that reports both. Ours is made to do the same.
    "46240": Reported(
        "a request is aborted during a load, and the connector reports a send as well",
        ("connector-contract",),
        (
            Edit(f"{_SCRIPTED}.request_finished", " and name not in self._under_way", ""),
            Edit(
                f"{_SCRIPTED}.end",
                ".append((name, rank, op.fails))",
                ".extend([(name, rank, op.fails)] * (1 + (name not in self._scripts)))",
            ),
        ),
    ),
    "43433": Reported(
        "the engine goes idle while a connector holds a finished request's blocks",
        ("progress",),
        (Edit(f"{_SCHEDULER}.has_finished_requests", "self.connector is None", "True"),),
    ),
    "50388": Reported(
        "a failed load stops an engine with several cache groups",
        ("no-crash",),
        (
            Edit(
                f"{_SCHEDULER}._handle_failed_recving",
                "affected_req_ids.add(req_id)",
                "(_,) = self.kv_cache_manager.get_block_ids(req_id); affected_req_ids.add(req_id)",
            ),
        ),
    ),
    "55226": Reported(
        "with a stream interval, the first pooled output trips an assertion",
        ("no-crash",),
        (
            Edit(
                "v1.engine.output_processor:RequestState.make_request_output",
                "if pooling_output is not None:",
                "if pooling_output is not None and self.stream_interval == 1:",
            ),
        ),
    ),
}
