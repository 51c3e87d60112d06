"""What vLLM resolves a serve line to.

A number, a switch or one of vLLM's own choices names nothing to run or fetch, so vLLM gets them
all. Of text it gets only what describes the model. Any other setting is either listed here as of
no account to scheduling and caches, or is reported as unread.
"""

import io
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, get_args

from vllm.config.speculative import SpeculativeMethod
from vllm.reasoning import ReasoningParserManager

from conformance.backends.sim import unquantized
from conformance.drive.served import (
    AMOUNTS,
    EVENTS,
    FEATURES,
    SWITCHES,
    Served,
    ServeLine,
    texts_in,
)
from conformance.drive.v1 import serve_connectors, serve_parser
from conformance.drive.v1.front import AVAILABLE
from conformance.drive.v1.serve_config import Refused, most_that_resolves, resolved
from conformance.errors import BadInput
from conformance.trace.model import PRESETS, Settings
from conformance.trace.routes import SERVER_FLAGS

_SIZES = (
    "block_size",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_gpu_blocks_override",
)
_OVERRIDES = "hf_overrides"
_OF_THE_MODEL = (
    "convert",
    "disable_sliding_window",
    _OVERRIDES,
    "language_model_only",
    "limit_mm_per_prompt",
    "revision",
)
_KEPT = frozenset((*FEATURES, *_SIZES, *_OF_THE_MODEL))
# vLLM gathers the first three into the drafter's config, and the fourth into the connector's.
_GATHERED = ("spec_method", "spec_model", "spec_tokens", "kv_offloading_backend")
# Another model has other defaults for these, so they are always spelled out.
_BY_MODEL = ("enable_chunked_prefill", "enable_prefix_caching")
_LENGTHS = ("num_speculative_tokens", "num_speculative_tokens_per_batch_size")
# Weights, kernels, devices, addresses, tokenizers and logs. After a dot is a key or a value.
_OF_NO_ACCOUNT = """
    *dtype *quantization* kv_cache_dtype_skip_layers calculate_kv_scales load_format download_dir
    model_loader_extra_config model_weights ignore_patterns safetensors_* pt_load_map_location
    hf_token trust_remote_code code_revision served_model_name allowed_* *tokenizer* tokens_only
    *generation_config reasoning_* structured_outputs_config logits_processors masked_token_ids
    media_io_kwargs mm_processor_* mm_shm_* mm_encoder_attn_* mm_encoder_fp8_* mm_encoder_tp_mode
    io_processor_plugin default_mm_loras lora_target_modules seed
    compilation_config enforce_eager *cudagraph* optimization_level kernel_config ir_op_priority
    attention_backend attention_config.backend attention_config.flash_attn_version mamba_backend
    moe_backend linear_backend *_prefill_backend *_decode_backend
    gpu_memory_utilization kv_cache_memory_bytes cpu_offload_* offload_* swap_space device_ids
    tensor_parallel_size data_parallel_* distributed_* nnodes node_rank master_* numa_*
    *expert_parallel *eplb* all2all_* enable_dbo dbo_* enable_sleep_mode sleep_*
    worker_extension_cls enable_cumem_allocator weight_transfer_config fail_on_environ_validation
    log_* logging_config *_log_* otlp_* collect_detailed_traces profiler_config *metrics*
    model_impl.vllm config_format.hf
    custom_histogram_buckets watchdog_config *elastic_ep* *fault_tolerance* *nccl* ray_* dp_sync_*
    enable_shm_tensor_arena mm_ipc_* mm_tensor_ipc model_share_config checkpoint_prepare_on_startup
    disable_custom_all_reduce expert_placement_strategy enable_flashinfer_autotune skip_mm_profiling
"""
# Ours must stay, and the last would fetch the model from elsewhere.
_NOT_FROM_ENVIRONMENT = (
    "VLLM_NO_USAGE_STATS",
    "VLLM_PLUGINS",
    "VLLM_USE_V2_MODEL_RUNNER",
    "VLLM_USE_MODELSCOPE",
)
_LIMITS = ("max_num_batched_tokens", "max_num_seqs")
_NO_FILE = "vLLM reads no file after `--config=`, only after `--config` and a space"
_LONGER = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"


def engine_settings(line: ServeLine) -> Served:
    with _silence():
        parsed = serve_parser.parse(line)
        given = {name: value for name, value in parsed.given.items() if name in AVAILABLE}
        if parsed.given.get("config") and "model" not in given:
            raise BadInput(_NO_FILE)
        model = _model(given.pop("model", None), line.folders)
        if model in PRESETS or os.path.isabs(model):
            given.pop("revision", None)  # only the hub has any
        matter = {name: value for name, value in given.items() if _may_matter(name, value)}
        read = {name: value for name, value in matter.items() if _is_read(name, value, parsed)}
        environment = _switches_in(line.environment)
        needed = (*_KEPT, *_GATHERED)
        config, drafter, taken = most_that_resolves(model, read, needed, environment)
        unread = matter.keys() - taken.keys()
        if texts := _foreign_overrides(model, taken):
            unread.add(_OVERRIDES)
            overrides: Any = taken[_OVERRIDES]
            taken[_OVERRIDES] = {key: overrides[key] for key in overrides if key not in texts}
        settings = _settings_of(config, taken, parsed.defaults)
        transfer = config.kv_transfer_config
        connectors = tuple(serve_connectors.connectors_in(transfer)) if transfer else ()
        notes = list(_notes(line, parsed, settings))
        notes += _set_aside(model, config.model_config, settings)
        if _LONGER in environment:
            notes += _cut_to_the_models_length(model, taken, settings)
    if drafter.get("model") == model:
        model = config.model_config.model  # it is a drafter that names the model which it serves
    others = {name: taken[name] for name in taken.keys() - {*_KEPT, *_GATHERED, "pooler_config"}}
    return Served(
        model=model,
        settings=settings,
        limits={name: vars(config.scheduler_config)[name] for name in _LIMITS},
        others=others,
        traits=frozenset(_traits(parsed, settings)),
        connectors=connectors,
        load_failure_policy=transfer.kv_load_failure_policy if connectors else None,
        speculation=_speculation(drafter),
        unread=tuple(sorted(unread)),
        left_out=tuple(sorted(given.keys() - {*_KEPT, *_GATHERED})),
        notes=tuple(notes),
        sees_images=_sees_images(config.model_config),
        latent_attention=_latent_attention(config.model_config),
    )


def _sees_images(model: Any) -> bool:
    media = model.multimodal_config
    return bool(media and not model.is_encoder_decoder and media.get_limit_per_prompt("image"))


def _latent_attention(model: Any) -> Literal["dense", "sparse"] | None:
    is_sparse = "index_topk" in model.hf_text_config.to_dict()
    return ("sparse" if is_sparse else "dense") if model.use_mla else None


def _set_aside(name: str, model: Any, settings: Settings) -> Iterator[str]:
    """What the caches do not depend on, and a config alone cannot give."""
    if unquantized.was_quantized(model.model):
        yield "its quantization is set aside, as no cache depends on how weights are stored"
    if name not in PRESETS and model.multimodal_config and not model.is_encoder_decoder:
        settings["language_model_only"] = True
        yield "its caches are read from its language model alone, as its encoder takes a tokenizer"


@contextmanager
def _silence() -> Iterator[None]:
    """This process's output is shown if it is lost, and vLLM logs what it is given."""
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        logging.disable()
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


def _model(name: str | None, folders: tuple[str, ...]) -> str:
    if not name:
        raise BadInput("it names no model")
    expanded = os.path.expanduser(name.replace("\0", ""))
    for path in filter(os.path.isdir, (Path(folder, expanded) for folder in folders)):
        if os.path.isfile(path / "config.json"):
            return str(path.resolve())
        if name not in PRESETS:
            raise BadInput(f"the model folder {path} has no config.json")
    if name.lower() in PRESETS:
        return name.lower()
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return name
    raise BadInput(
        "its model is not a folder on this machine, a hub ID (org/name) or a preset; "
        "a folder with the model's config.json is enough"
    )


def _may_matter(name: str, value: object) -> bool:
    names = [f"{name}.{value}"]
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and isinstance(table := json.loads(value), dict):
            names = [f"{name}.{key}" for key in table]
    return not (_is_of_no_account(name) or all(map(_is_of_no_account, names)))


def _is_of_no_account(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _OF_NO_ACCOUNT.split())


def _is_read(name: str, value: object, parsed: serve_parser.Parsed) -> bool:
    is_known = name in (*_KEPT, *_GATHERED, *serve_parser.TABLES, *parsed.choices)
    return is_known or isinstance(value, int | float | None)


def _switches_in(environment: dict[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name.startswith("VLLM_") and name not in _NOT_FROM_ENVIRONMENT
        if value.lower() in ("0", "1", "true", "false")
    }


def _foreign_overrides(model: str, taken: Settings) -> list[str]:
    """Those with text that the model's config has no place for. Overrides reach saved traces."""
    overrides: Any = taken.get(_OVERRIDES, {})
    if not isinstance(overrides, dict):
        raise BadInput("--hf-overrides takes a table")
    names = [key for key in overrides if any(texts_in(overrides[key])) and "rope" not in key]
    if names:
        rest = {key: overrides[key] for key in overrides if key not in names}
        with suppress(Refused):
            plain = resolved(model, _of_the_model(taken) | {_OVERRIDES: rest}, {})[0].model_config
            own = plain.hf_config.to_dict() | plain.hf_text_config.to_dict()
            return [name for name in names if name not in own]
    return []


def _of_the_model(taken: Settings) -> Settings:
    return {name: taken[name] for name in _OF_THE_MODEL if name in taken}


def _settings_of(config: Any, taken: Settings, defaults: Settings) -> Settings:
    """As resolved, where that differs from what a small engine would take by itself."""
    model, scheduler = config.model_config, config.scheduler_config
    parts = (config.parallel_config, model, config.cache_config, scheduler, config.lora_config)
    found = {name: value for part in parts if part for name, value in vars(part).items()}
    found |= {"scheduling_policy": scheduler.policy, "enable_lora": bool(config.lora_config)}
    found["runner"] = "pooling" if model.runner_type == "pooling" else defaults["runner"]
    if model.is_mm_prefix_lm and scheduler.is_multimodal_model:
        found["disable_chunked_mm_input"] = True  # CUDA's platform class sees to that
    settings = _of_the_model(taken)
    settings |= {name: found[name] for name in _SIZES if name in taken}
    for name in AVAILABLE & found.keys() & {*SWITCHES, *AMOUNTS}:
        value = found[name]
        is_changed = value != defaults[name] and (value or defaults[name] or name in taken)
        if name in _BY_MODEL or (is_changed and value is not None):
            settings[name] = value
    # The first follows from the model's layers, and the second from a drafter too.
    for name in {"mamba_cache_mode", "async_scheduling"} - taken.keys():
        settings.pop(name, None)
    settings.pop("kv_offloading_size", None)  # it is among the connectors now
    events: Any = taken.get(EVENTS)
    if events and events.enable_kv_cache_events:
        # They are made as in the deployment, and go to none of its addresses.
        settings[EVENTS] = {"enable_kv_cache_events": True, "publisher": "null"}
    return dict(sorted(settings.items()))


def _cut_to_the_models_length(model: str, taken: Settings, settings: Settings) -> Iterator[str]:
    """No engine of ours has the variable that allows a greater length."""
    own = _of_the_model(taken) | {"max_model_len": None}
    most = resolved(model, own, {})[0].model_config.max_model_len
    if isinstance(length := settings.get("max_model_len"), int) and length > most:
        settings["max_model_len"] = most
        yield f"max_model_len is taken as the model's own, {most}"


def _speculation(drafter: Settings) -> Settings:
    if not drafter:
        return {}
    method, model = drafter.get("method"), drafter.get("model")
    if method is not None and method not in get_args(SpeculativeMethod):
        raise BadInput("--speculative-config: this vLLM has no such method")
    is_lookup = str(method or model).strip("[").startswith(("ngram", "suffix"))
    is_head = not is_lookup and method not in (None, "draft_model")
    kind = "mtp" if str(method).endswith("mtp") else "head" if is_head else "model"
    lengths = {name: drafter[name] for name in _LENGTHS if drafter.get(name) is not None}
    if str(count := lengths.get(_LENGTHS[0])).isdecimal():
        lengths[_LENGTHS[0]] = int(str(count))
    if '"' in json.dumps(list(lengths.values())):
        raise BadInput("--speculative-config: the number of drafts must be a number")
    exact = "ngram" if str(method or model).strip("[]") == "ngram" else "lookup"
    return {"method": exact if is_lookup else kind, **lengths}


def _traits(parsed: serve_parser.Parsed, settings: Settings) -> Iterator[str]:
    """Also of what a small engine goes without, so that no bug is said to take that in vain."""
    yield from parsed.given.keys() & AVAILABLE - FEATURES
    parsers = ReasoningParserManager.list_registered()
    for name, value in (parsed.defaults | parsed.given | settings).items():
        is_choice = name in parsed.choices or (name == "reasoning_parser" and value in parsers)
        if name in (*AVAILABLE, *SERVER_FLAGS) and (isinstance(value, bool) or is_choice):
            yield f"{name}={str(value).lower()}"


def _notes(line: ServeLine, parsed: serve_parser.Parsed, settings: Settings) -> Iterator[str]:
    for name in serve_parser.switched_off_in_file(line):
        is_on = settings.get(name, parsed.defaults.get(name) or name == "async_scheduling")
        if is_on is True and name not in parsed.given:
            flag = name.replace("_", "-")
            yield (
                f"vLLM drops `{flag}: false` in a file, so the default holds; "
                f"`no-{flag}: true` switches it off"
            )
    if parsed.given.get("config"):
        yield _NO_FILE
    if names := sorted(name for name in line.environment if name.startswith("VLLM_")):
        yield f"the small engine goes without these variables: {', '.join(names)}"
