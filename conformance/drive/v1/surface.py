"""Read the settings, request fields, methods, routes and kinds of cache from vLLM itself."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

from vllm import EngineArgs, PoolingParams, SamplingParams, inputs
from vllm.config import CacheConfig, SchedulerConfig, VllmConfig
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from conformance.drive.surface import (
    Document,
    Field,
    Names,
    Plain,
    Surface,
    sorted_out,
    values_to_draw,
)
from conformance.probes.names import has, is_released_cache_class, subject
from conformance.probes.v1.caches import why_left_out
from conformance.trace.surface import (
    CALLS,
    METHODS,
    NOT_SETTINGS,
    ONLY_ON_SIM,
    REQUEST_FIELDS,
    SETTINGS,
    TYPES,
)

_OF_SCHEDULING = (SchedulerConfig, CacheConfig)
_OF_HTTP = "conformance.drive.v1.http.surface"  # older releases lack what it imports
_OF_THE_APP = (
    "entrypoints.launchers.app.build_app",
    "entrypoints.launchers.api_server.app_state.init_app_state",
    "entrypoints.cli.serve.make_arg_parser",
)


def _fields_of(config: Any) -> dict[str, Field]:
    """pydantic has the bounds, of the classes that it validates."""
    checked = vars(config).get("__pydantic_fields__", {})
    return {
        field.name: Field(own.annotation, own.default, tuple(own.metadata))
        if (own := checked.get(field.name))
        else Field(field.type, field.default)
        for field in dataclasses.fields(config)
        if field.init and not field.name.startswith("_")
    }


def _configs() -> Iterator[Any]:
    yield from _OF_SCHEDULING
    for field in dataclasses.fields(VllmConfig):
        yield from filter(dataclasses.is_dataclass, (field.type, *typing.get_args(field.type)))


@cache
def _settings() -> tuple[dict[str, Field], dict[str, str]]:
    """Each of EngineArgs as its config declares it, and which config that is."""
    fields, homes = _fields_of(EngineArgs), dict[str, str]()
    for config in _configs():
        for name, field in _fields_of(config).items():
            if name in fields and name not in homes:
                fields[name], homes[name] = field, config.__name__
    return fields, homes


@cache
def fields_of_params(params: Any) -> dict[str, Field]:
    kinds, defaults = typing.get_type_hints(params, include_extras=True), params()
    own = (name for name in params.__struct_fields__ if not name.startswith("_"))
    return {name: Field(kinds[name], getattr(defaults, name)) for name in own}


def new_settings() -> frozenset[str]:
    return frozenset(_settings()[0].keys() - {*TYPES, *SETTINGS.by_hand})


def _of_scheduling() -> set[str]:
    names = {name for config in _OF_SCHEDULING for name in _fields_of(config)} - NOT_SETTINGS
    return names | {"scheduling_policy", "kv_cache_dtype"}


def plain(backend: str) -> Plain:
    own, new = _of_scheduling(), new_settings()
    wanted = (own | new) - (frozenset() if backend == "sim" else ONLY_ON_SIM)
    settings = {name: field for name, field in _settings()[0].items() if name in wanted}
    drawn = Plain(
        values_to_draw(settings, SETTINGS),
        values_to_draw(fields_of_params(SamplingParams), REQUEST_FIELDS),
        values_to_draw(fields_of_params(PoolingParams), REQUEST_FIELDS),
        frozenset(own),
        new,
    )
    return drawn._replace(
        unknown=_settings_by_standing(drawn).unknown + _fields_by_standing(drawn).unknown
    )


def callable_on(front: type) -> tuple[str, ...]:
    return tuple(name for name in _methods_of(front) if name in CALLS)


def _methods_of(front: type) -> list[str]:
    return [name for name, _ in inspect.getmembers(front, callable) if not name.startswith("_")]


def surface() -> Surface:
    drawn = plain("sim")
    methods = _methods_of(LLMEngine) + _methods_of(AsyncLLM)
    return Surface(
        _settings_by_standing(drawn),
        _fields_by_standing(drawn),
        sorted_out(methods, {*METHODS.by_hand, *CALLS}, METHODS.left_out),
        _routes(),
        _caches(),
        drawn.of_scheduling,
    )


def _settings_by_standing(drawn: Plain) -> Names:
    fields, homes = _settings()
    others = {
        name: f"only the scheduler's and the cache's are drawn unaided, and this is {whose}'s"
        for name in fields.keys() - drawn.of_scheduling - drawn.new
        for whose in [homes.get(name, "EngineArgs")]
    }
    driven = {*SETTINGS.by_hand, *drawn.settings, *ONLY_ON_SIM}
    return sorted_out({*fields, *drawn.of_scheduling}, driven, others | SETTINGS.left_out)


def _fields_by_standing(drawn: Plain) -> Names:
    prompts = (inputs.TextPrompt, inputs.TokensPrompt, inputs.EmbedsPrompt)
    fields = [*fields_of_params(SamplingParams), *fields_of_params(PoolingParams)]
    fields += [name for prompt in prompts for name in prompt.__annotations__]
    driven = {*REQUEST_FIELDS.by_hand, *drawn.sampling, *drawn.pooling}
    return sorted_out(fields, driven, REQUEST_FIELDS.left_out)


def _routes() -> Names:
    """None are read of a release that has no http front."""
    return import_module(_OF_HTTP).routes() if has_app() else Names()


def document() -> Document:
    found: Document = import_module(_OF_HTTP).document()
    return found


def has_app() -> bool:
    return all(map(has, _OF_THE_APP))


def _caches() -> Names:
    names = set(subject().files.cache_classes())
    reasons = {name: why_left_out(name) for name in filter(is_released_cache_class, names)}
    left_out = {name: why for name, why in reasons.items() if why}
    return sorted_out(names, reasons.keys() - left_out.keys(), left_out)
