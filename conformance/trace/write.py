"""Write a trace as TOML, one operation to a line."""

from dataclasses import asdict, fields

import tomli_w

from conformance.observation.facts import Inset, decoded
from conformance.trace.model import FORMAT, Trace
from conformance.trace.ops import OP_NAMES, TABLES, Op, Prefix
from conformance.trace.settings import NONE


def dumps(trace: Trace) -> str:
    head = {
        "format": FORMAT,
        "title": trace.title,
        "source": trace.source,
        "model": trace.model,
        "front": None if trace.front == "sync" else trace.front,
    }
    expect = (
        {key: value for key, value in asdict(trace.expect).items() if value} if trace.expect else {}
    )
    if len(expect.get("vllm", ())) == 1:
        expect["vllm"] = expect["vllm"][0]
    engine = {name: NONE if value is None else value for name, value in trace.engine.items()}
    tables = {"engine": engine, "expect": expect}
    parts = [
        tomli_w.dumps({key: value for key, value in head.items() if value is not None}),
        "ops = [\n" + "".join(f"  {_inline(op)},\n" for op in trace.ops) + "]\n",
        *(tomli_w.dumps({name: table}) for name, table in tables.items() if table),
    ]
    # The reader takes a bare no-break space for a plain one.
    return "\n".join(parts).replace("\xa0", r"\u00a0")


def _inline(item: Op | Prefix | Inset) -> str:
    pairs = [] if isinstance(item, Prefix | Inset) else [f'op = "{OP_NAMES[type(item)]}"']
    for field in fields(item):
        value = getattr(item, field.name)
        if isinstance(value, Prefix):
            pairs.append(f"{field.name} = {_inline(value)}")
        elif value and field.name in TABLES:
            pairs.append(f"{field.name} = {_spelled(decoded(value))}")
        elif value and field.name in ("hash_ids", "more_prompts"):
            pairs.append(f"{field.name} = {list(value)}")
        elif value and isinstance(value, tuple):
            pairs.append(f"{field.name} = [{', '.join(map(_inline, value))}]")
        elif value != field.default:
            pairs.append(tomli_w.dumps({field.name: value}).rstrip("\n"))
    return f"{{ {', '.join(pairs)} }}"


def _spelled(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{_key(key)} = {_spelled(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    return tomli_w.dumps({"x": NONE if value is None else value}).removeprefix("x = ").rstrip("\n")


def _key(key: str) -> str:
    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")
