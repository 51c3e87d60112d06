"""Engine settings: vLLM's `EngineArgs` names, checked without loading vLLM."""

import json
from collections.abc import Collection

from conformance.errors import BadInput, shown, unknown
from conformance.trace import values
from conformance.trace.model import Settings
from conformance.trace.routes import SERVER_FLAGS
from conformance.trace.surface import NONE as NONE
from conformance.trace.surface import TYPES

_CHOICES = {
    "scheduling_policy": ("fcfs", "priority"),
    "preemption_mode": ("recompute", "swap"),
    "mamba_cache_mode": ("align", "all", "none"),
}
_AT_LEAST = {
    "block_size": 1,
    "long_prefill_token_threshold": 0,
    "max_model_len": 1,
    "max_num_batched_tokens": 1,
    "max_num_seqs": 1,
    "num_gpu_blocks_override": 1,
    "num_scheduler_steps": 1,
    "pipeline_parallel_size": 1,
    "tensor_parallel_size": 1,
}


def parse_settings(given: object, also: Collection[str] = ()) -> Settings:
    """Check a table of settings. `also` names those that only the vLLM under test has."""
    settings: Settings = {}
    for name, value in values.table(given).items():
        if name == "model":
            raise BadInput("give the model with --model, or as the trace's own `model` key")
        if name not in TYPES and name not in SERVER_FLAGS and name not in also:
            raise BadInput(unknown("engine setting", name, {*TYPES, *SERVER_FLAGS, *also}))
        with values.at(name):
            settings[name] = _typed(name, value)
    return settings


def parse_assignments(assignments: list[str], also: Collection[str] = ()) -> Settings:
    """Check settings given as KEY=VALUE. A value that starts with { or [ is JSON."""
    given: Settings = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise BadInput(f"expected KEY=VALUE, got {shown(assignment)}")
        try:
            given[name] = json.loads(value) if value.lstrip()[:1] in ("{", "[") else value
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{name}: not valid JSON: {error}") from None
    return parse_settings(given, also)


def _typed(name: str, value: object) -> object:
    if name in _CHOICES:
        return values.choice(value, "value", _CHOICES[name])
    kind = type(SERVER_FLAGS[name][0]).__name__ if name in SERVER_FLAGS else TYPES.get(name)
    if value is None or (isinstance(value, str) and value.strip() == NONE):
        return None
    if kind == "int" or name in _AT_LEAST:
        return values.whole(value, _AT_LEAST.get(name))
    if kind == "bool":
        return values.flag(value)
    if kind == "str":
        return values.text(value)
    plain = plain_value(value)
    if kind == "float" and type(plain) not in (int, float):
        raise BadInput(f"expected a number, got {shown(value)}")
    _refuse_nulls(plain)
    return plain


def plain_value(value: object) -> object:
    return _unquoted(value.strip()) if isinstance(value, str) else value


def _unquoted(spelled: str) -> object:
    if spelled == NONE:
        return None
    if spelled.lower() in ("true", "false"):
        return spelled.lower() == "true"
    for number in (int, float):
        try:
            return number(spelled)
        except ValueError:
            continue
    return spelled


def _refuse_nulls(value: object) -> None:
    if value is None:
        raise BadInput("a trace cannot hold null inside a setting; leave that key out")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_nulls(item)
