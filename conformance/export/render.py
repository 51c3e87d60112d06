"""Assemble a script from its scenario, its one check, and the helpers that those two need."""

import ast
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from conformance.engines.topology import is_paired
from conformance.export import scenario
from conformance.export.checks import check_for
from conformance.export.header import VARIABLE, Header
from conformance.export.source import Code, literal, names_in, spread, without_unused
from conformance.findings.results import Finding, Replay
from conformance.model.transfers.base import Transfers
from conformance.observation.profile import Build, Feature, Profile
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.trace.errors import BadInput
from conformance.trace.model import (
    PRESETS,
    PRESETS_WITH_IMAGES,
    SCRIPTED_CONNECTOR,
    Settings,
    Trace,
    connector_in,
    takes_eagle_head,
)
from conformance.trace.ops import (
    CUMULATIVE,
    OP_NAMES,
    STOP_TOKEN,
    Add,
    Append,
    Compile,
    EndInput,
    FailCopy,
    LoadAdapter,
    Op,
    Pause,
    RemoveAdapter,
    Transfer,
)

_BACKENDS = Path(__file__).parents[1] / "backends"
_WITHOUT_CALL = (EndInput, Compile, Transfer, FailCopy, LoadAdapter, RemoveAdapter)
# Every value passes through `literal`, so nobody's text can become code by being forgotten.
_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    finalize=literal,
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(code=Code, spread=spread)


class SeenOn(NamedTuple):
    """The engine on which a replay showed the finding."""

    build: Build
    profile: Profile
    is_v0: bool
    hang_seconds: float
    reaches_end: bool  # no crash or stall came after it


def seen_on(engine: SupervisedEngine, done: Replay, is_v0: bool) -> SeenOn:
    invariants = {finding.signature.invariant for finding in done.result.findings}
    reaches_end = invariants.isdisjoint(("no-crash", "progress"))
    return SeenOn(engine.build, engine.profile, is_v0, engine.hang_seconds, reaches_end)


def refuse_undrivable(trace: Trace, is_v0: bool) -> None:
    for name, value in trace.engine.items():
        if name.endswith("parallel_size") and value != 1:
            raise BadInput(f"export cannot write a script for {name} = {value!r}, only for 1")
    if trace.model in PRESETS_WITH_IMAGES:
        raise BadInput(f"export cannot write a script for {trace.model}, which needs a processor")
    if connector_in(trace.engine) == SCRIPTED_CONNECTOR:
        raise BadInput("export cannot write a script for the scripted connector")
    if is_paired(trace.engine):
        raise BadInput("export cannot write a script for a prefill and a decode engine")
    if trace.engine.get("runner") == "pooling":
        raise BadInput("export cannot write a script for pooling")
    if takes_eagle_head(trace.model, trace.engine.get("speculative_config")):
        raise BadInput("export cannot write a script for the presets' EAGLE head")
    for op in trace.ops:
        if what := _undrivable(op):
            raise BadInput(f"export cannot write a script for {what}")
    if trace.front == "async" and not is_v0:
        raise BadInput(
            "export cannot write a script for V1's async front. "
            "If the trace is for V0, name the release with --vllm"
        )


def _undrivable(op: Op) -> str | None:
    if isinstance(op, Pause) and op.clears:
        return "a pause that clears the caches"
    if not isinstance(op, Add):
        return OP_NAMES[type(op)] if isinstance(op, _WITHOUT_CALL) else None
    has = {
        f"outputs = {op.outputs!r}": op.outputs != CUMULATIVE,
        "an adapter": op.adapter,
        "hash_ids": op.hash_ids,
        "images": op.images,
        "embeddings": op.embeds,
        "a stop string": op.stops_on_string,
        "a grammar": op.grammar,
        "penalties": op.penalties,
    }
    return next(filter(has.get, has), None)


def title_of(finding: Finding) -> str:
    """A trace's title is about the finding that it expects, and may not fit another."""
    trace = finding.trace
    return (trace.expect and trace.title) or finding.violation.message.partition("\n")[0]


def render(finding: Finding, seen: SeenOn) -> str:
    trace, signature, profile = finding.trace, finding.signature, seen.profile
    assert trace.model
    check = check_for(signature, profile)
    adds = [op for op in trace.ops if isinstance(op, Add)]
    options = [scenario.options_of(add) for add in adds]
    used = set().union(*options)
    values = {
        "v0": seen.is_v0,
        "offloads": profile.offloads,
        "kind": signature.kind,
        "cause": signature.cause,
        "fields": {name: value for name, value in scenario.DEFAULTS.items() if name in used},
        "last_id": _unused_id({single.id for add in adds for single in add.singles()}),
        "reaches_end": seen.reaches_end,
        "pending_table": Code(profile.pending_table),
        "hang_seconds": math.ceil(seen.hang_seconds),
    }
    checking = _TEMPLATES.get_template(f"checks/{check.template}.py.j2").render(
        values | check.values
    )
    compares, is_preset = check.template == "logprobs", trace.model in PRESETS
    severity, version = finding.violation.severity, seen.build.version
    settings = _settings(trace, seen)
    script = _TEMPLATES.get_template("script.py.j2").render(
        values,
        about=Header(title_of(finding), *signature, severity, version, trace.model)._asdict(),
        settings=settings,
        needed=[
            name
            for name, value in trace.engine.items()
            if type(value) is int and name in settings and name not in dict(profile.altered)
        ],
        scenario=scenario.lines_of(trace.ops, profile),
        check=Code(checking.strip()),
        names=names_in(checking),
        config=_preset_config(trace.model) if is_preset else None,
        weights=_weights() if is_preset and (compares or "speculative_config" in settings) else "",
        is_async=trace.front == "async",
        pauses=Pause() in trace.ops,
        logprobs=compares or (seen.is_v0 and check.template == "exception"),
        # Some V0 releases take no logits processor, and a stop on the first token needs none.
        late_stop=Feature.LATE_STOP in profile.features
        and not (seen.is_v0 and all(each.get("stop_after", 1) == 1 for each in options)),
        stop_token=STOP_TOKEN,
        patience=_patience(trace, profile),
    )
    return without_unused(script, keep=VARIABLE)


def _settings(trace: Trace, seen: SeenOn) -> Settings:
    base: Settings = {"skip_tokenizer_init": True, "disable_log_stats": True}
    if trace.model not in PRESETS:
        base["model"] = trace.model
    else:
        base |= {"load_format": "dummy", "max_model_len": seen.profile.max_model_len}
        # Left to fill a GPU, so small a model would get millions of blocks.
        if seen.profile.blocks:
            base["num_gpu_blocks_override"] = seen.profile.blocks
        if seen.is_v0:
            base["swap_space"] = 1 / 128
    settings = base | {k: v for k, v in trace.engine.items() if k in seen.build.settings}
    # The presets' tokenizer is not in the script, and none of its requests needs one.
    return settings | {"skip_tokenizer_init": True} if trace.model in PRESETS else settings


def _unused_id(taken: Collection[str]) -> str:
    name = "last"
    while any(other.startswith(name) for other in taken):
        name += "_"
    return name


def _patience(trace: Trace, profile: Profile) -> int:
    tokens = sum(op.prompt for op in trace.ops if isinstance(op, Append))
    for op in trace.ops:
        if isinstance(op, Add):
            length = min(op.prompt + op.max_tokens, profile.max_model_len)
            tokens += length * op.n * (op.count or 1)
    for_transfers = Transfers.patience if profile.offloads else 0
    return 2 * (tokens + profile.lookahead + profile.in_flight) + 8 + for_transfers


def _preset_config(preset: str) -> object:
    return json.loads((_BACKENDS / "presets" / preset / "config.json").read_text())


def _weights() -> Code:
    """The backends' own way of drawing weights, so that the script computes what the replay did."""
    source = (_BACKENDS / "weights.py").read_text()
    first = next(each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef))
    return Code("\n".join(source.split("\n")[first.lineno - 1 :]).strip())
