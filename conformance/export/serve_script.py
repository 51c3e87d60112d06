"""Build a script that sends a finding's requests to a stock `vllm serve`, as `openai` clients."""

import json
from collections.abc import Iterator, Sequence
from textwrap import indent

from conformance.check.violations import Signature
from conformance.export.assemble import Piece, assemble, part
from conformance.export.case import BACKENDS_FOLDER, Case
from conformance.export.literals import literal, packed
from conformance.export.short_script import laid_out
from conformance.observation.clients import Sent
from conformance.process.supervisor.environment import PRIVATE
from conformance.trace.model import (
    PRESETS,
    PRESETS_WITH_IMAGES,
    WITH_OUR_TEMPLATE,
    Trace,
    takes_eagle_head,
)
from conformance.trace.ops import Abort, Add, Finish, Step
from conformance.trace.routes import CHAT_TEMPLATE, MODEL, REQUEST_ROUTES

_HOW = """It starts `vllm serve` on loopback, and tries ten times, as a real server keeps no order.
With no GPU, run it with `vllm-conformance exec`."""
_STEP_SECONDS = {"sim": 0.003, "cpu": 0.02, "gpu": 0.01}
# For each part of an answer that may differ, the keys under which responses have it.
_FIELDS = {
    "text": ("text", "content"),
    "reasoning": ("reasoning", "thinking"),
    "calls": ("arguments", "name"),
    "logprobs": ("logprob", "bytes", "tokens", "token_logprobs", "text_offset"),
    "reasoning tokens": ("reasoning_tokens",),
}


def _symptom_of(signature: Signature) -> tuple[str, dict[str, object]] | None:
    invariant, kind, cause = signature
    what = cause.partition(": ")[2].partition(" not as in")[0].partition(".")[0]
    if invariant == "no-crash" or kind in ("server-error", "cut-off", "raised"):
        return "failure", {}
    if invariant == "progress" or (invariant, kind) == ("response-contract", "never-ended"):
        return "no_answer", {}
    if kind in ("not-aborted", "abort-ignored"):
        return "still_running", {}
    if kind == "differs":
        return "difference", {"FIELDS": _FIELDS.get(what, (what.replace(" ", "_"),))}
    if (kind, what) == ("wrong-usage", "cached tokens"):
        return "cached_tokens", {}
    return ("load", {}) if cause.startswith("/load") else None


def serve_script(case: Case, trace: Trace, sent: Sequence[Sent]) -> str | None:
    """`trace` is the finding's, as it shows over HTTP. None if no client could see it there."""
    symptom = _symptom_of(case.finding.signature)
    has_adapters = any(type(op) is Add and op.adapter for op in trace.ops)
    has_head = takes_eagle_head(trace.model, trace.engine.get("speculative_config"))
    if not symptom or trace.model not in PRESETS or has_adapters or has_head:
        return None
    given = {
        "FLAGS": list(_flags(case, trace)),
        "ENVIRONMENT": PRIVATE | {"VLLM_USE_RUST_FRONTEND": "0", "no_proxy": "127.0.0.1"},
        "STEP_SECONDS": _STEP_SECONDS[case.build.backend],
        "TAKES_ON": any(REQUEST_ROUTES[each.route].then for each in sent),
        **symptom[1],
        "MODEL_FILES": dict(_files(trace)),
    }
    calls = indent("\n".join(_calls(trace, iter(sent))), "    ")
    pieces = [
        Piece(f"async def requests(clients):\n{calls}"),
        part(f"symptoms/{symptom[0]}", given),
    ]
    pieces += [part("serve_client", given), part("serve_main", given)]
    header = case.header | {"backend": case.build.backend}
    return laid_out(header, _HOW, assemble(pieces, given))


def _calls(trace: Trace, sent: Iterator[Sent]) -> Iterator[str]:
    names: set[str] = set()
    for op in trace.ops:
        if isinstance(op, Add):
            for add, request in zip(op.singles(), sent, strict=False):
                names.add(add.id)
                route = REQUEST_ROUTES[request.route]
                yield _sending(add.id, request.route, request.body, *filter(None, [route.then]))
                if add.twice:
                    whole = {k: v for k, v in request.body.items() if not k.startswith("stream")}
                    yield _sending(f"{add.id}, whole", route.like or request.route, whole)
                if add.hangs_up:
                    yield "await clients.step(1)"
                    yield f"clients.hang_up({literal(add.id)})"
        elif isinstance(op, Step):
            yield f"await clients.step({op.times})"
        elif isinstance(op, Finish) and op.id in names:
            yield f"await clients.finish({literal(op.id)})"
        elif isinstance(op, Abort) and op.id in names:
            yield "await clients.step(1)"
            yield f"clients.hang_up({literal(op.id)})"


def _sending(*arguments: object) -> str:
    return packed("clients.send(", list(map(literal, arguments)), ")")


def _flags(case: Case, trace: Trace) -> Iterator[str]:
    settings = {"load_format": "dummy", "served_model_name": MODEL, **trace.engine}
    settings.setdefault("max_model_len", case.profile.max_model_len)
    settings.setdefault("num_gpu_blocks_override", case.profile.blocks)
    settings["enable_auto_tool_choice"] = "tool_call_parser" in settings or None
    settings["enable_log_requests"] = settings.get("enable_log_outputs")
    if trace.model in PRESETS_WITH_IMAGES:
        settings |= {"limit_mm_per_prompt": {"video": 0}, "trust_request_mm_kwargs": True}
    settings = WITH_OUR_TEMPLATE.get(str(trace.model), {}) | settings
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if name in ("tokenizer", "skip_tokenizer_init", "disable_log_stats") or value is None:
            continue
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={value if isinstance(value, str) else json.dumps(value)}"


def _files(trace: Trace) -> Iterator[tuple[str, str]]:
    presets = BACKENDS_FOLDER / "presets"
    tokenizer = "mixed-tokenizer" if "tokenizer" in trace.engine else "tokenizer"
    # Beside a model's config, the tokenizer would be taken for that model's own.
    for within, folder in (("", str(trace.model)), ("tokenizer/", tokenizer)):
        for path in sorted((presets / folder).iterdir()):
            text = json.dumps(json.loads(path.read_bytes()), separators=(",", ":"))
            yield within + path.name, text
    yield "chat_template.jinja", CHAT_TEMPLATE
