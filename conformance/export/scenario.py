"""A trace's operations as the lines of a script."""

from collections.abc import Iterator
from dataclasses import replace

from conformance.export.source import Code, literal
from conformance.observation.profile import Profile
from conformance.trace.ops import (
    Abort,
    Add,
    Append,
    Finish,
    Op,
    Pause,
    ResetPrefixCache,
    Resume,
    Step,
)

DEFAULTS = {"n": 1, "priority": 0, "stop_after": None, "resumable": False, "salt": 0}


def options_of(add: Add) -> dict[str, object]:
    """The optional fields that have an effect."""
    add = replace(add, stop_after=add.stops_at)
    return {name: value for name in DEFAULTS if (value := getattr(add, name)) != DEFAULTS[name]}


def lines_of(ops: tuple[Op, ...], profile: Profile) -> list[Code]:
    return [Code(line) for op in ops for line in _lines(op, profile)] or [Code("pass")]


def _lines(op: Op, profile: Profile) -> Iterator[str]:
    indent = ""
    if isinstance(op, Add) and op.count is not None:
        yield f"for name in ({literal(op.id)} + str(i) for i in range({op.count})):"
        indent += "    "
    if isinstance(op, Add | Append) and not profile.admits(op.prompt):
        yield f"{indent}with contextlib.suppress(Exception):  # vLLM may refuse this length"
        indent += "    "
    yield indent + _call(op)


def _call(op: Op) -> str:
    match op:
        case Add():
            name = literal(op.id) if op.count is None else "name"
            prompt = f"tokens({name}, {op.prompt})"
            if op.prefix:
                prompt = f"sharing({literal(op.prefix.of)}, {op.prefix.tokens}, {prompt})"
            options = "".join(f", {key}={literal(value)}" for key, value in options_of(op).items())
            return f"add({name}, {prompt}, max_tokens={op.max_tokens}{options})"
        case Step():
            return "step()" if op.times == 1 else f"step(times={op.times})"
        case Abort():
            return f"abort({literal(op.id)})"
        case Finish():
            return f"finish({literal(op.id)})"
        case Append():
            limit = f", max_tokens={op.max_tokens}" if op.max_tokens else ""
            return f"append({literal(op.id)}, {op.prompt}{limit})"
        case ResetPrefixCache():
            offloaded = ", reset_connector=True" if op.offloaded else ""
            return f"engine.reset_prefix_cache(reset_running_requests={op.force}{offloaded})"
        case Pause() | Resume():
            return f"pause({isinstance(op, Pause)})"
        case _:
            raise AssertionError("a trace with this operation is refused before this")
