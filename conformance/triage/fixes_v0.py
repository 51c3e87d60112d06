"""Small changes under which a V0 fixture passes. They tell bugs apart, and are not fit to merge."""

from conformance.patching.edits import Edit, Fix

_SCHEDULER = "core.scheduler:Scheduler"
_ENGINE = "engine.llm_engine:LLMEngine"
_STEPS = (f"{_ENGINE}.step", "engine.async_llm_engine:_AsyncLLMEngine.step_async")
_JAMBA = "model_executor.models.jamba"
_MAMBA_CACHE = "model_executor.models.mamba_cache:MambaCacheManager"
_ITS_LATER_BASE = "model_executor.models.constant_size_cache:ConstantSizeCache"


def _fix(vllm: str, function: str, old: str, new: str) -> Fix:
    return Fix((Edit(function, old, new),), (vllm,))


def _before(function: str, anchor: str, depth: int, *lines: str) -> Edit:
    """Put lines before the statement that starts with `anchor`, which is `depth` levels deep."""
    return Edit(function, anchor, f"\n{'    ' * depth}".join((*lines, anchor)))


def _insert(vllm: str, function: str, anchor: str, depth: int, *lines: str) -> Fix:
    return Fix((_before(function, anchor, depth, *lines),), (vllm,))


def _in_mamba_cache(edit: Edit) -> Edit:
    moved = edit._replace(function=edit.function.replace(_MAMBA_CACHE, _ITS_LATER_BASE))
    return edit._replace(otherwise=moved)


def _in_both_steps(vllm: str, old: str, new: str) -> Fix:
    return Fix(tuple(Edit(step, old, new) for step in _STEPS), (vllm,))


def _ids_stay_queued(vllm: str, condition: str) -> Fix:
    taken, unless = "finished_requests_ids = ", "finished_requests_ids = [] if "
    edits = (
        Edit(
            step,
            f"{taken}self.scheduler[",
            f"{unless}{condition} else self.scheduler[",
            # Several fixes change this line, and one may come on top of another.
            otherwise=Edit(step, unless, f"{unless}{condition} or "),
        )
        for step in _STEPS
    )
    return Fix(tuple(edits), (vllm,))


def _swap_only_step_processes_output(vllm: str) -> Fix:
    return _in_both_steps(
        vllm,
        "if not allow_async_output_proc and len(",
        "if not (allow_async_output_proc and seq_group_metadata_list) and len(",
    )


def _ignored_is_reported(vllm: str) -> Fix:
    return _insert(
        vllm,
        f"{_SCHEDULER}.schedule",
        "now = time.time()",
        2,
        "for dropped in scheduler_outputs.ignored_seq_groups:",
        "    self._finished_requests_ids.append(dropped.request_id)",
        "    for seq in dropped.get_seqs():",
        "        self.free_seq(seq)",  # one dropped while swapped out still has its swap blocks
    )


# As in https://github.com/vllm-project/vllm/pull/15296
_SWAP_ONLY_STEP_KEEPS_IDS = _ids_stay_queued("0.5.2", "not seq_group_metadata_list")
_ABORT_TAKES_OUTPUT_BACK = _insert(
    "0.7.3",
    f"{_ENGINE}.abort_request",
    "for scheduler in self.scheduler:",
    2,
    "request_id = {request_id} if isinstance(request_id, str) else set(request_id)",
    "decisions = [each.scheduler_outputs for each in self.cached_scheduler_outputs]",
    "decisions += [o.scheduler_outputs for c in self.scheduler_contexts for o in c.output_queue]",
    "for dropped in (each.ignored_seq_groups for each in decisions if each):",
    "    dropped[:] = [group for group in dropped if group.request_id not in request_id]",
)
_IDLE_STEP_KEEPS_IDS = _ids_stay_queued("0.7.3", "scheduler_outputs.is_empty()")


def _with_idle_fix(fix: Fix) -> Fix:
    """For a fix that queues an ID on a step with nothing to run, which would then drop it."""
    return fix._replace(edits=fix.edits + _IDLE_STEP_KEEPS_IDS.edits)


_LATER_STEP_KEEPS_IDS = _ids_stay_queued(
    "0.6.4.post1", "any(group.state.current_step for group in seq_group_metadata_list)"
)

_SWAP_ONLY_STEP_PROCESSES_OUTPUT = _swap_only_step_processes_output("0.7.3")

_SET_ASIDE_IS_COUNTED = _insert(
    "0.7.3",
    f"{_SCHEDULER}._schedule_running",
    "self._async_stopped.append(seq_group)",
    4,
    "budget.add_num_seqs(seq_group.request_id, 1)",
)

_VICTIM_OUTPUT_IS_PROCESSED = _insert(
    "0.7.3",
    f"{_SCHEDULER}._schedule_priority_preemption",
    "self._preempt(vseq_group,",
    4,
    "if self.use_async_output_proc:",
    "    self.output_proc_callback(request_id=vseq_group.request_id)",
    "if vseq_group.is_finished():",
    "    self._free_finished_seq_group(vseq_group)",
    "    continue",
)

# That release's prefill kernels take no state, so a later chunk goes through the decoding ones.
_CHUNK_CONTINUES_STATE = _insert(
    "0.5.3",
    f"{_JAMBA}:JambaMambaMixer.forward",
    "offset = 0",
    3,
    "bounds = attn_metadata.query_start_loc.tolist()",
    "for row, done in enumerate(attn_metadata.context_lens_tensor.tolist()):",
    "    state = MambaCacheParams(not done, conv_state[row, None], ssm_state[row, None])",
    "    chunk = hidden_states[bounds[row]:bounds[row + 1]]",
    "    for piece in chunk.split(1 if done else len(chunk)):",
    "        piece.copy_(self.mamba_forward(piece[None], state)[0])",
    "return hidden_states",
)

FIXES = {
    "abort-never-reported": _insert(
        "0.5.2",
        f"{_SCHEDULER}.abort_seq_group",
        "for aborted_group in aborted_groups:",
        3,
        "self._finished_requests_ids += [group.request_id for group in aborted_groups]",
    ),
    "allocate-before-release": _insert(
        "0.5.2",
        f"{_JAMBA}:JambaForCausalLM.forward",
        "batch_size = input_ids.shape[0]",
        3,
        "self._release_mamba_cache(kwargs['finished_requests_ids'])",
    ),
    "async-stopped-exhausts-slots": _SET_ASIDE_IS_COUNTED,
    "async-stopped-exhausts-slots-mid-prefill": _SET_ASIDE_IS_COUNTED,
    "async-stopped-misses-abort": _SWAP_ONLY_STEP_PROCESSES_OUTPUT,
    "async-stopped-never-cleared": _SWAP_ONLY_STEP_PROCESSES_OUTPUT,
    "async-stopped-never-cleared-swap": _SWAP_ONLY_STEP_PROCESSES_OUTPUT,
    "chunked-prefill-drops-mamba-state": _CHUNK_CONTINUES_STATE,
    "chunked-recompute-drops-mamba-state": _CHUNK_CONTINUES_STATE,
    "empty-prompt-kills-step": _insert(
        "0.5.3",
        f"{_ENGINE}._add_processed_request",
        "block_size = self.cache_config.block_size",
        2,
        "if not processed_inputs['prompt_token_ids']:",
        "    raise ValueError('the prompt has no tokens')",
    ),
    "free-called-twice": _fix(
        "0.7.3",
        "engine.output_processor.single_step:"
        "SingleStepOutputProcessor._process_sequence_group_outputs",
        "scheduler.free_seq(seq)",
        "pass",
    ),
    "full-pool-prefill-livelock": _insert(
        "0.7.3",
        f"{_SCHEDULER}._can_append_slots",
        "return self.block_manager.can_append_slots(",
        2,
        "if seq_group.is_prefill() and not locals().get('num_lookahead_slots'):",
        "    return True",
    ),
    "dropped-prompt-answers-after-abort": _ABORT_TAKES_OUTPUT_BACK,
    "dropped-prompt-ends-reused-id": _ABORT_TAKES_OUTPUT_BACK,
    "dropped-prompt-ends-reused-id-other-prompt": _ABORT_TAKES_OUTPUT_BACK,
    "idle-step-drops-finished-id": _IDLE_STEP_KEEPS_IDS,
    "idle-step-drops-finished-id-async": _IDLE_STEP_KEEPS_IDS,
    "idle-step-drops-finished-id-first": _IDLE_STEP_KEEPS_IDS,
    "ignored-never-reported": _with_idle_fix(_ignored_is_reported("0.5.3")),
    "ignored-never-reported-multi-step": _with_idle_fix(_ignored_is_reported("0.7.3")),
    "long-prompt-runs-when-chunked": _fix(
        "0.7.3",
        f"{_SCHEDULER}._schedule_prefills",
        "if num_new_tokens > prompt_limit:",
        "if waiting_seqs[0].get_len() > prompt_limit:",
    ),
    "mamba-compaction-raises": _fix(
        "0.6.2",
        f"{_JAMBA}:JambaForCausalLM._clean_up_first_bs_blocks",
        "self._swap_indices(",
        "self._swap_pair_indices_and_mappings(",
    ),
    "multi-step-drops-finished-id": _LATER_STEP_KEEPS_IDS,
    "multi-step-drops-finished-id-async": _LATER_STEP_KEEPS_IDS,
    "multi-step-full-pool-raises": _insert(
        "0.7.3",
        "worker.multi_step_worker:MultiStepWorker.prepare_input",
        "virtual_engine = execute_model_req.virtual_engine",
        3,
        "if not execute_model_req.seq_group_metadata_list:",
        "    return None, self.prepare_worker_input(execute_model_req), {}",
    ),
    "multi-step-overwrites-logprobs": _insert(
        "0.7.3",
        "worker.multi_step_model_runner:_pythonize_sampler_output",
        "logprobs = next(iter(seq_output.logprobs.values()))",
        5,
        "seq_output.logprobs = {next_token_id: Logprob(0.0)}",
    ),
    "multi-step-parallel-sampling-raises": _fix(
        "0.6.2",
        "model_executor.layers.sampler:_sample_with_torch",
        "multinomial_samples[sampling_type].to(torch.long)",
        "multinomial_samples[sampling_type][:, :1].to(torch.long)",
    ),
    "multi-step-repeats-swap": _fix(
        "0.7.3",
        "worker.multi_step_worker:MultiStepWorker._get_driver_input_and_broadcast",
        "worker_input = multi_step_state.worker_input",
        "worker_input = dataclasses.replace(multi_step_state.worker_input, "
        "blocks_to_swap_in=None, blocks_to_swap_out=None, blocks_to_copy=None)",
    ),
    "parallel-sampling-abort-ignored": _insert(
        "0.7.3",
        f"{_ENGINE}.abort_request",
        "for scheduler in self.scheduler:",
        2,
        "request_id = {request_id} if isinstance(request_id, str) else set(request_id)",
        "request_id |= {child for child, parent in self.seq_id_to_seq_group.items()",
        "               if parent.group_id in request_id}",
        "for child in request_id:",
        "    self.seq_id_to_seq_group.pop(child, None)",
    ),
    # On earlier releases this fixture shows the next bug, which keeps every record.
    "parallel-sampling-abort-keeps-records": _fix(
        "0.10.2",
        f"{_SCHEDULER}.abort_seq_group",
        "del seq_id_to_seq_group[aborted_group.request_id]",
        "parent = seq_id_to_seq_group.pop(aborted_group.request_id); "
        "[seq_id_to_seq_group.pop(child, None) for child in parent.finished_reqs]",
    ),
    "parallel-sampling-records-kept": _insert(
        "0.7.3",
        "outputs:RequestOutput.from_seq_group",
        "group.finish_seq(seq_group)",
        4,
        "del seq_id_to_seq_group[seq_group.request_id]",
    ),
    # No message to the worker has room for preempted IDs, so they go through a global.
    "priority-preemption-exhausts-slots": Fix(
        (
            # One that is swapped out needs its slot, so nothing is admitted in its place.
            Edit(
                f"{_SCHEDULER}._schedule_chunked_prefill",
                "prefills = self._schedule_prefills(",
                "prefills = prefills if self.swapped or running_scheduled.swapped_out "
                "else self._schedule_prefills(",
            ),
            _before(
                f"{_SCHEDULER}._preempt_by_recompute",
                "for seq in seqs:",
                2,
                "globals().setdefault('preempted_ids', []).append(seq_group.request_id)",
            ),
            _in_mamba_cache(
                _before(
                    f"{_MAMBA_CACHE}.current_run_tensors",
                    "self._release_finished_requests(",
                    3,
                    "from vllm.core import scheduler",
                    "self._release_finished_requests(vars(scheduler).pop('preempted_ids', []))",
                )
            ),
        ),
        ("0.7.3",),
    ),
    # A swapped victim would keep its successor out: no prefill starts while one is swapped.
    "priority-swap-queued-as-waiting": _fix(
        "0.7.3",
        f"{_SCHEDULER}._schedule_priority_preemption",
        "self._preempt(vseq_group, blocks_to_swap_out)",
        "mode, self.user_specified_preemption_mode = self.user_specified_preemption_mode, "
        "'recompute'; self._preempt(vseq_group, []); self.user_specified_preemption_mode = mode",
    ),
    "priority-victim-finishes-unreported": _with_idle_fix(_VICTIM_OUTPUT_IS_PROCESSED),
    "priority-victim-kills-multi-step": _VICTIM_OUTPUT_IS_PROCESSED,
    "priority-victim-kills-next-step": _VICTIM_OUTPUT_IS_PROCESSED,
    # Not enough under multi-step, which hands over the same IDs on each step of a decision.
    "reused-id-gets-no-slot": Fix(
        (
            _in_mamba_cache(
                Edit(
                    f"{_MAMBA_CACHE}.current_run_tensors",
                    "request_ids_to_seq_ids, finished_requests_ids)",
                    "request_ids_to_seq_ids, [])",
                    otherwise=_before(
                        f"{_JAMBA}:JambaForCausalLM.forward",
                        "request_ids_to_seq_ids = kwargs[",
                        3,
                        "self._release_mamba_cache(kwargs['finished_requests_ids'])",
                        "kwargs['finished_requests_ids'] = []",
                    ),
                )
            ),
        ),
        ("0.7.3", "0.5.3", "0.5.2"),
    ),
    "swap-only-step-drops-finished-id": _SWAP_ONLY_STEP_KEEPS_IDS,
    "swap-only-step-drops-finished-id-async": _SWAP_ONLY_STEP_KEEPS_IDS,
    "swap-only-step-leaves-output-queued": _swap_only_step_processes_output("0.6.2"),
    "swap-only-step-overruns-max-tokens": _SWAP_ONLY_STEP_PROCESSES_OUTPUT,
    "swap-only-step-overruns-stop-token": _SWAP_ONLY_STEP_PROCESSES_OUTPUT,
    "swap-only-step-stale-output-raises": _SWAP_ONLY_STEP_PROCESSES_OUTPUT,
    "swapped-prefill-never-returns": _insert(
        "0.7.3",
        f"{_SCHEDULER}._schedule_swapped",
        "infeasible_seq_groups: List",
        2,
        "enable_chunking = self.scheduler_config.chunked_prefill_enabled",
    ),
    "swapped-request-dropped-raises": _SWAP_ONLY_STEP_PROCESSES_OUTPUT,
    "swapped-request-dropped-raises-async": _SWAP_ONLY_STEP_PROCESSES_OUTPUT,
}
