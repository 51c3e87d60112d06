"""A trace as it might be with larger blocks. Only a replay tells which variant behaves alike."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import TypeVar

from conformance.observation.facts import Inset
from conformance.trace.model import PRESETS, Settings, Trace
from conformance.trace.ops import Add, Append, Op, Prefix, Step

_Stretch = Callable[[int], int]
_Inset = TypeVar("_Inset", bound=Inset)

_UNIT = "prefix_match_unit"
_BUDGETS = (
    "max_num_batched_tokens",
    "max_num_scheduled_tokens",
    "long_prefill_token_threshold",
    "pp_microbatch_min_tokens",
)
_IN_PROPORTION = (
    _UNIT,
    "prefix_cache_retention_interval",
    "kv_offloading_size",
    "encoder_cache_size",
)
_PRESET_POSITIONS = 4096
# How far back a preset's local attention reads, under its config's name for that.
PRESET_WINDOWS = {
    "gemma3": {"sliding_window": 10},
    "gemma4": {"sliding_window": 10},
    "llama4": {"attention_chunk_size": 16},
}


def stretched(
    trace: Trace, block: int, length: int, times: int, keeps_unit: bool = False
) -> Iterator[Trace]:
    """`block` and `length` are what the engine resolved. Those with short answers come first."""
    unit = trace.engine.get(_UNIT)
    grid = unit if isinstance(unit, int) and not keeps_unit else block
    seen = []
    for answers_too, of_sizes, of_prompts in product(
        (False, True), _stretches(block, times)[:2], _stretches(grid, times)
    ):
        engine = _settings(trace, block, length, times, of_sizes)
        engine |= {_UNIT: unit} if unit and keeps_unit else {}
        ops = tuple(_ops(trace.ops, of_prompts, times if answers_too else 1))
        if (variant := replace(trace, engine=engine, ops=ops)) not in seen:
            seen.append(variant)
            yield variant


def _stretches(grid: int, times: int) -> list[_Stretch]:
    """Each takes an edge of the grid to an edge. They differ in what becomes of the rest."""

    def from_edge(rounded_up_from: float) -> _Stretch:
        def stretch(tokens: int) -> int:
            whole, rest = divmod(tokens, grid)
            edge = (whole + (rest >= rounded_up_from)) * grid
            return edge * times + tokens - edge

        return stretch

    return [from_edge((grid + 1) / 2), lambda tokens: tokens * times, from_edge(grid), from_edge(1)]


def _settings(trace: Trace, block: int, length: int, times: int, stretch: _Stretch) -> Settings:
    settings = {**trace.engine, "block_size": block * times, "max_model_len": stretch(length)}
    for name, value in trace.engine.items():
        if name in _BUDGETS and isinstance(value, int):
            settings[name] = max(value, stretch(value))
        elif name in _IN_PROPORTION and isinstance(value, int | float):
            settings[name] = value * times
    overrides = {}
    if trace.model in PRESETS and stretch(length) > _PRESET_POSITIONS:
        overrides["max_position_embeddings"] = stretch(length)
    for name, window in PRESET_WINDOWS.get(trace.model or "", {}).items():
        overrides[name] = stretch(window)
    return {**settings, "hf_overrides": overrides} if overrides else settings


def _insets(insets: tuple[_Inset, ...], stretch: _Stretch) -> Iterator[_Inset]:
    end = 0
    for inset in insets:
        at = max(end, stretch(inset.at))
        end = max(at + 1, stretch(inset.end))
        yield replace(inset, at=at, tokens=end - at)


def _ops(ops: tuple[Op, ...], stretch: _Stretch, steps_times: int) -> Iterator[Op]:
    # For each ID, where its last answer ends: before, and now.
    ends: dict[str, tuple[int, int]] = {}
    asked: dict[str, tuple[int, int]] = {}

    def answer(start: int, new_start: int, tokens: int) -> int:
        return max(1, stretch(start + tokens) - new_start) if steps_times > 1 else tokens

    for op in ops:
        if isinstance(op, Add):
            prompt = stretch(op.prompt)
            most = answer(op.prompt, prompt, op.max_tokens)
            stop = op.stop_after and answer(op.prompt, prompt, op.stop_after)
            prefix = op.prefix and Prefix(op.prefix.of, stretch(op.prefix.tokens))
            lifted = replace(op, prompt=prompt, max_tokens=most, stop_after=stop, prefix=prefix)
            lifted = replace(lifted, remote=stretch(op.remote))
            images, embeds = tuple(_insets(op.images, stretch)), tuple(_insets(op.embeds, stretch))
            lifted = replace(lifted, images=images, embeds=embeds).with_prompt(prompt)
            old, new = asked[op.id] = op.stops_at or op.max_tokens, lifted.stops_at or most
            # A session drops the last token of each answer.
            ends[op.id] = op.prompt + old - 1, prompt + new - 1
            yield lifted
        elif isinstance(op, Append) and op.id in ends and op.prompt:
            before, now = ends[op.id]
            prompt = max(1, stretch(before + op.prompt) - now)
            old, new = (op.max_tokens, op.max_tokens) if op.max_tokens else asked[op.id]
            ends[op.id] = before + op.prompt + old - 1, now + prompt + new - 1
            yield replace(op, prompt=prompt)
        elif isinstance(op, Step):
            yield replace(op, times=op.times * steps_times)
        else:
            yield op
