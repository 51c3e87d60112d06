"""What an exported script says of itself, which is read without running it."""

import ast
from contextlib import suppress
from typing import NamedTuple

from conformance.findings.violations import Signature

VARIABLE = "FINDING"


class Header(NamedTuple):
    title: str
    invariant: str
    kind: str
    cause: str
    severity: str
    vllm: str  # the release that it was seen on
    model: str

    @property
    def signature(self) -> Signature:
        return Signature(self.invariant, self.kind, self.cause)


def read_header(script: ast.Module) -> Header | None:
    """None for a script that somebody else wrote."""
    for statement in script.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Dict() as table) if name == VARIABLE:
                with suppress(ValueError, TypeError, KeyError):
                    given = ast.literal_eval(table)
                    return Header(*(str(given[field]) for field in Header._fields))
    return None
