"""Make findings of the Hypothesis `@invariant` methods of a plugin's machine."""

import re
import traceback
from collections.abc import Iterator
from typing import Any

import pytest
from hypothesis.stateful import INVARIANT_MARKER

from conformance.check.violations import Signature, Violation

# Any other exception is a fault in the plugin.
FAILURES = (AssertionError, pytest.fail.Exception)


def _declared(machine: type[Any]) -> dict[str, Any]:
    members = (getattr(machine, name, None) for name in dir(machine))
    declared = (getattr(member, INVARIANT_MARKER, None) for member in members)
    return {each.function.__name__: each for each in declared if each}


def violation_of(machine: type[Any], failure: BaseException) -> Violation:
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(failure.__traceback__))
    name = next(function for function in functions if function in _declared(machine))
    spelled = re.sub("[^a-z0-9]", "-", name.lower())[:60]
    return Violation(
        Signature(f"x-{spelled}", "failed", "an invariant of the machine"),
        f"{name} failed: {failure}".rstrip(": "),
        detail="".join(traceback.format_exception(failure, limit=-1)),
    )


def on_plain_machine(machine: type[Any], plain: object) -> Iterator[Violation]:
    """A replay runs no rules, so an invariant that reads what its own rules keep is left out."""
    for invariant in _declared(machine).values():
        try:
            if all(holds(plain) for holds in invariant.preconditions):
                invariant.function(plain)
        except FAILURES as failure:
            yield violation_of(machine, failure)
        except AttributeError as error:
            if error.obj is not plain:
                raise
