"""Build a script that carries our harness and replays the trace, and so can show any finding."""

import re
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

from conformance.export.assemble import Piece, assemble, part
from conformance.export.case import Case
from conformance.export.literals import Code, literal
from conformance.export.short_script import OPENING

_PACKAGE = Path(__file__).parents[1]
# All that `run.replay` needs on either side of the process boundary.
_CARRIED = (
    *("backends", "check", "drive", "findings", "observation", "patching", "probes", "process"),
    *("run", "trace", "__init__.py", "errors.py", "extensions.py", "watch/__init__.py"),
)
_HOW = """After the code, as comments, comes the source of vllm-conformance's harness, which the
script unpacks into a temporary folder and runs. That takes Python 3.11 or later."""


def whole_script(case: Case) -> str:
    trace = case.finding.trace
    given = {
        "FINDING": case.header | {"front": trace.front, "backend": case.build.backend},
        "SETTINGS": dict(trace.engine),
    }
    lines = "".join(f"        {_constructed(op)},\n" for op in trace.ops)
    operations = Piece(f"def operations(ops):\n    return (\n{lines}    )")
    assembly = assemble([operations, part("whole_main", given)], given)
    sections = (
        OPENING.format(_HOW),
        "\n".join(assembly.standard_imports),
        "\n".join(assembly.constants),
        f"\n{assembly.code}",
        "".join(_harness("v1" if case.is_v0 else "v0")),
    )
    return "\n\n".join(sections)


def _constructed(value: object) -> Code:
    if isinstance(value, tuple):
        return Code(f"({''.join(f'{_constructed(each)}, ' for each in value).strip()})")
    if not is_dataclass(value):
        return literal(value)
    arguments = (
        f"{field.name}={_constructed(getattr(value, field.name))}"
        for field in fields(value)
        if field.default is MISSING or getattr(value, field.name) != field.default
    )
    return Code(f"ops.{type(value).__name__}({', '.join(arguments)})")


def _harness(other_generation: str) -> Iterator[str]:
    places = (_PACKAGE / place for place in _CARRIED)
    for path in sorted(path for place in places for path in (place, *place.rglob("*"))):
        name = path.relative_to(_PACKAGE)
        is_wanted = {other_generation, f"cpu_{other_generation}"}.isdisjoint(name.parts)
        if is_wanted and path.suffix in (".py", ".json", ".toml"):
            yield f"#> harness/{name}\n"
            # Renamed so that it does not clash with an installed `conformance` package.
            text = re.sub(r"(?<!-)\bconformance\b", "harness", path.read_text("utf-8"))
            yield from (f"#|{line}\n" for line in text.split("\n"))
