"""Read from a running core how its scheduler was configured, leaving out what has no effect."""

import inspect
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

import torch
from vllm.v1 import core as core_package
from vllm.v1.structured_output import StructuredOutputManager

from conformance.drive.recipe import Made, Recipe
from conformance.probes.names import has
from conformance.trace.model import Settings

# vLLM derives these from the rest, or they concern only the memory on a device.
_LEFT_OUT = frozenset(
    (
        *("max_num_scheduled_tokens", "max_num_encoder_input_tokens", "encoder_cache_size"),
        *("num_gpu_blocks_override", "kv_cache_layout", "pipeline_stages", "page_size_padded"),
        *("gpu_memory_utilization", "enable_extensible_kv_cache", "block_stride_alignment"),
        *("mamba_page_size_padded", "head_size_v", "dcp_sharded", "user_specified_block_size"),
        *("mamba_block_size", "unprojected_specs", "disable_hybrid_kv_cache_manager"),
        *("global_kv_cache_groups", "component_specs", "cache_hit_alignment_tokens"),
    )
)
# What a layer holds is of no account to a scheduler.
_EMPTIED: dict[str, object] = {"shapes": (), "dtypes": (), "kv_cache_tensors": []}


def recipe_of(core: Any, settings: Settings) -> Recipe:
    config, scheduler = core.vllm_config, core.scheduler
    writer, length = _Writer(), config.model_config.max_model_len
    model = {"0": Made("", "str(folder)"), "skip_tokenizer_init": True, "max_model_len": length}
    is_async = bool(config.scheduler_config.async_scheduling)
    asked = {"max_model_len": length, "is_encoder_decoder": False, "async_scheduling": is_async}
    limits = writer.made(config.scheduler_config, **asked)
    parts: dict[str, object] = {
        "0": writer.named("model", Made("vllm.config", "ModelConfig", model)),
        "1": writer.named("cache", writer.made(config.cache_config)),
        "scheduler_config": writer.named("limits", limits),
        "device_config": Made("vllm.config", "DeviceConfig", {"0": "cpu"}),
    }
    if isinstance(drafting := settings.get("speculative_config"), dict):
        made = Made("vllm.config", "SpeculativeConfig", drafting)
        parts["speculative_config"] = writer.named("drafting", made)
    if (stages := config.parallel_config.pipeline_parallel_size) > 1:
        parts["parallel_config"] = Made("vllm.config", "ParallelConfig", {"0": stages})
    whole = writer.named("config", Made("vllm.config", "VllmConfig", parts))
    writer.named("cache.num_gpu_blocks", config.cache_config.num_gpu_blocks)
    layout = scheduler.kv_cache_config
    groups = [writer.group(each) for each in layout.kv_cache_groups]
    groups_made = writer.named("groups", groups)
    layout_made = writer.named("layout", writer.made(layout, kv_cache_groups=groups_made))
    hash_block_size = scheduler.kv_cache_manager.block_pool.hash_block_size
    grammars = _name_of(StructuredOutputManager)._replace(arguments={"0": whole})
    arguments = (whole, layout_made, grammars, scheduler.block_size, hash_block_size)
    in_order: dict[str, object] = {str(at): each for at, each in enumerate(arguments)}
    writer.named("", _name_of(type(scheduler))._replace(arguments=in_order))
    return Recipe(
        tuple(writer.steps),
        config.num_speculative_tokens,
        hash_block_size if config.cache_config.enable_prefix_caching else 0,
        has("ModelRunnerOutput.req_id_to_index"),
    )


class _Writer:
    def __init__(self) -> None:
        self.steps: list[tuple[str, object]] = []

    def named(self, name: str, value: object) -> Made:
        self.steps.append((name, value))
        return Made("", name)

    def once(self, stem: str, value: object) -> Made:
        alike = [step for step in self.steps if step[0].startswith(stem)]
        earlier = next((Made("", name) for name, each in alike if each == value), None)
        return earlier or self.named(f"{stem}{len(alike)}", value)

    def group(self, group: Any) -> Made:
        """With one layer, and with its spec and its manager's config by name."""
        if not has("KVCacheGroup.kv_cache_specs"):
            spec = self.once("spec", self.made(group.kv_cache_spec))
            return self.made(group, layer_names=["layer"], kv_cache_spec=spec)
        spec = self.once("spec", self.made(next(iter(group.kv_cache_specs.values()))))
        manager = self.once("manager", self.made(group.manager_config))
        return self.made(group, kv_cache_specs={"layer": spec}, manager_config=manager)

    def made(self, value: Any, **instead: object) -> Made:
        arguments: dict[str, object] = {}
        in_order = list(inspect.signature(type(value)).parameters.values())
        for place, field in enumerate(each for each in fields(value) if each.init):
            own = getattr(value, field.name)
            if _is_required(field) or _matters(field, own):
                is_next = _is_required(field) and len(arguments) == place
                is_next = is_next and _is_at(in_order, place, field.name)
                given = instead.pop(field.name, _EMPTIED.get(field.name, MISSING))
                key = str(place) if is_next else field.name
                arguments[key] = self._spelled(own) if given is MISSING else given
        return _name_of(type(value))._replace(arguments=arguments | instead)

    def _spelled(self, value: Any) -> object:
        if isinstance(value, type):
            return _name_of(value)
        if isinstance(value, torch.dtype):
            return Made("torch", str(value))
        if isinstance(value, Enum):
            kind = _name_of(type(value))
            return kind._replace(name=f"{kind.name}.{value.name}")
        if is_dataclass(value):
            made = self.made(value)
            return self.once("params", made) if made.arguments else made
        return type(value)(map(self._spelled, value)) if type(value) in (list, tuple) else value


def _is_at(parameters: list[inspect.Parameter], place: int, name: str) -> bool:
    there = parameters[place]
    return there.name == name and there.kind is there.POSITIONAL_OR_KEYWORD


def _name_of(cls: type) -> Made:
    is_config = cls.__module__.startswith("vllm.config.")
    return Made("vllm.config" if is_config else cls.__module__, cls.__qualname__)


def _is_required(field: Field[Any]) -> bool:
    return field.default is MISSING and field.default_factory is MISSING


def _matters(field: Field[Any], value: object) -> bool:
    default: Any = field.default if field.default_factory is MISSING else field.default_factory()
    # Pydantic keeps a field's default in an object of its own.
    if hasattr(default, "get_default"):
        default = default.get_default(call_default_factory=True)
    is_read = f".{field.name}" in _source_of_core()
    return is_read and value != default and field.name not in _LEFT_OUT


@cache
def _source_of_core() -> str:
    files = Path(core_package.__file__).parent.rglob("*.py")
    return "".join(path.read_text("utf-8") for path in files)
