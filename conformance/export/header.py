"""The `FINDING` table at the top of an exported script, read without running the script."""

import ast
from contextlib import suppress
from typing import NamedTuple

from conformance.check.violations import Signature

VARIABLE = "FINDING"


class Header(NamedTuple):
    title: str
    invariant: str
    kind: str
    cause: str
    severity: str
    vllm: str  # the release that it was seen on
    model: str
    backend: str = ""  # set only by a script that carries our harness

    @property
    def signature(self) -> Signature:
        return Signature(self.invariant, self.kind, self.cause)


def read_header(script: ast.Module) -> Header | None:
    """None if the script has no such table."""
    for statement in script.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Dict() as table) if name == VARIABLE:
                with suppress(ValueError, TypeError):
                    given = ast.literal_eval(table)
                    known = (field for field in Header._fields if field in given)
                    return Header(**{field: str(given[field]) for field in known})
    return None
