"""Build a test for vLLM's own suite: of a bare scheduler where possible, else of an engine."""

import re
from collections.abc import Iterator
from textwrap import indent

from conformance.drive.recipe import Made, Recipe
from conformance.export import scenario
from conformance.export.assemble import Piece, assemble, part
from conformance.export.case import Case, title_of
from conformance.export.checks import checks_for
from conformance.export.literals import Code, keywords, literal, packed
from conformance.export.short_script import client_pieces

MOST_LINES = 100
_CHECKSUM_LINES = 2  # lines that `drafts.write` adds
_BY_ANY_TEST = "exception"  # a test needs no code for this check: any exception fails it


def scheduler_tests(case: Case, name: str, recipe: Recipe) -> Iterator[str]:
    trace, profile = case.finding.trace, case.profile
    if profile.connector or profile.pools or not all(map(scenario.has_call, trace.ops)):
        return
    calls = scenario.ForScheduler(trace.ops, profile).piece
    for check in checks_for(case.finding.signature, profile, case.is_v0):
        for accepts in (False, True)[: check.needs_only_a_scheduler * (1 + bool(recipe.drafts))]:
            checking, given = case.checked_by(check)
            given |= {
                "TOKEN": scenario.TOKEN,
                "IN_FLIGHT": profile.in_flight,
                "DRAFTS": 0 if profile.schedules_ahead else recipe.drafts,
                "ACCEPTS_DRAFTS": accepts,
                "HASH_BLOCK_SIZE": recipe.hash_block_size,
                "INDEXES_OUTPUT": recipe.indexes_output,
            }
            # `parts.core` itself reports requests that never finish.
            checks = [checking] * (check.part not in (_BY_ANY_TEST, "progress"))
            pieces = [_builder(recipe), part("core", given), part("watching", given), *checks]
            yield from _if_short(case, [*pieces, _test(name, "Core", calls, given)], given)


def engine_tests(case: Case, name: str) -> Iterator[str]:
    if not case.fits_a_client:
        return
    calls = scenario.for_client(case.finding.trace.ops, case.profile)
    for check in checks_for(case.finding.signature, case.profile, case.is_v0):
        checking, given = case.checked_by(check)
        checks = [checking] * (check.part != _BY_ANY_TEST)
        pieces = [*client_pieces(given), *checks, _test(name, "Client", calls, given)]
        yield from _if_short(case, pieces, given)


def _test(name: str, driver: str, calls: Piece, given: dict[str, object]) -> Piece:
    uses = given["CHECK_USES"]
    assert isinstance(uses, set)
    lines = [
        f"run = {driver}(tmp_path)",
        *["begin(run)"] * ("begin" in uses),
        calls.code,
        "run.wind_up()",
        *["at_end(run)"] * ("at_end" in uses),
    ]
    body = indent("\n".join(filter(None, lines)), "    ")
    return Piece(f"def {name}(tmp_path):\n{body}", calls.imports)


def _if_short(case: Case, pieces: list[Piece], given: dict[str, object]) -> Iterator[str]:
    # Any exception fails a test, so it does not need the `Bug` class.
    *ours, test = pieces
    plain = [
        each._replace(code=each.code.replace("raise Bug(", "raise AssertionError("))
        for each in ours
    ]
    assembly = assemble([*plain, test], given)
    sections = (
        f'""{literal(title_of(case.finding).replace(chr(34), chr(39)))}""',
        "\n".join(assembly.standard_imports),
        "\n".join(assembly.other_imports),
        "\n".join(assembly.constants),
    )
    spaced = "\n\n".join(filter(None, sections)) + f"\n\n\n{assembly.code}\n"
    compact = spaced.replace("\n\n\n", "\n\n")
    for source in (spaced, compact, re.sub(r"\n\n(?!def |class )", "\n", compact)):
        if source.count("\n") + _CHECKSUM_LINES <= MOST_LINES:
            yield source
            return


def _builder(recipe: Recipe) -> Piece:
    imports = {("pathlib", "Path"), ("typing", "Any"), ("torch", "")}

    def spelled(value: object) -> object:
        match value:
            case Made(module, name, None):
                imports.add((module, name.partition(".")[0] if module != "torch" else ""))
                return Code(name)
            case Made():
                opening, arguments = call(value)
                return Code(f"{opening}{', '.join(arguments)})")
            case tuple():
                return Code(
                    f"({', '.join(map(literal, map(spelled, value)))}{',' * (len(value) == 1)})"
                )
            case list():
                return list(map(spelled, value))
            case dict():
                return {key: spelled(item) for key, item in value.items()}
        return value

    def call(made: Made) -> tuple[str, list[str]]:
        assert made.arguments is not None
        named = {key: spelled(value) for key, value in made.arguments.items()}
        in_order = [literal(named.pop(key)) for key in list(named) if key.isdigit()]
        return f"{spelled(made._replace(arguments=None))}(", [*in_order, *keywords(named)]

    lines = [
        "def create_scheduler(folder: Path) -> Any:",
        """    llama = '{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}'""",
        """    (folder / "config.json").write_text(llama)""",
    ]
    for target, value in recipe.steps:
        start = f"    {target} = " if target else "    return "
        if isinstance(value, Made) and value.arguments is not None:
            opening, arguments = call(value)
            lines.append(packed(start + opening, arguments, ")"))
        elif isinstance(value, list):
            lines.append(packed(f"{start}[", map(literal, map(spelled, value)), "]"))
        else:
            lines.append(start + literal(spelled(value)))
    return Piece("\n".join(lines), frozenset(each for each in imports if each[0]))
