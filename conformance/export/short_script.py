"""Build a short script: the trace's operations, one check, and a client that drives one engine."""

from collections.abc import Iterator
from textwrap import indent

from conformance.export import scenario
from conformance.export.assemble import Assembly, Piece, assemble, cut, part
from conformance.export.case import BACKENDS_FOLDER, Case
from conformance.export.checks import checks_for
from conformance.export.header import VARIABLE
from conformance.export.literals import assigned

OPENING = '''"""Reproduce the vLLM bug that FINDING describes. It needs only vLLM.

Exit status: 1 if the bug shows, 0 if it does not, and 3 if this script cannot tell.
{}
"""'''
_IF_NOT_IMPORTED = """except ImportError as error:
    print(f"CANNOT TELL: {error}")
    sys.exit(3)"""


def client_pieces(given: dict[str, object]) -> list[Piece]:
    return [part("client", given), part("watching", given), cut(BACKENDS_FOLDER / "weights.py", {})]


def short_scripts(case: Case) -> Iterator[str]:
    if not case.fits_a_client:
        return
    engine = "V0" if case.is_v0 else "V1"
    how = f"It is for the {engine} engine. With no GPU, run it with `vllm-conformance exec`."
    calls = scenario.for_client(case.finding.trace.ops, case.profile)
    steps = Piece(f"def scenario(run):\n{indent(calls.code or 'pass', '    ')}", calls.imports)
    for check in checks_for(case.finding.signature, case.profile, case.is_v0):
        checking, given = case.checked_by(check)
        pieces = [steps, checking, *client_pieces(given), part("script_main", given)]
        yield laid_out(case.header, how, assemble(pieces, given))


def laid_out(header: dict[str, str], how: str, assembly: Assembly) -> str:
    imports = indent("\n".join(assembly.other_imports), "    ")
    sections = (
        OPENING.format(how),
        "from __future__ import annotations",
        "\n".join(assembly.standard_imports),
        f"try:\n{imports}\n{_IF_NOT_IMPORTED}",
        "\n".join([assigned(VARIABLE, header), *assembly.constants]),
        f"\n{assembly.code}\n",
    )
    return "\n\n".join(sections)
