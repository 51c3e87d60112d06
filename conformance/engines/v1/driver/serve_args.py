"""Read a `vllm serve` command line with vLLM's own parser."""

from argparse import ArgumentError
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn

from vllm.utils.argparse_utils import FlexibleArgumentParser

from conformance.engines.v1.driver.front import AVAILABLE
from conformance.trace.errors import BadInput, unknown
from conformance.trace.model import Settings

_PLACES = ("common", "launchers", "openai")


def engine_settings(words: Sequence[str]) -> Settings:
    """Those that differ from the defaults. No error repeats a value, which may be a key."""
    parser = _parser()
    flags = parser._option_string_actions
    known: list[str] = []
    for word in words:
        flag, equals, value = word.partition("=")
        name, dot, rest = flag.partition(".")
        if word.startswith("--"):
            name = name.replace("_", "-")
            # A switch that has no opposite is off unless it is given.
            if name not in flags and f"--{name.removeprefix('--no-')}" in flags:
                continue
            if name not in flags:
                raise BadInput(unknown("flag of vllm serve", name, flags))
            word = "".join((name, dot, rest, equals, value))
        known += word.split("=", 1) if word.startswith("--model=") else [word]
    model = {}
    while "--model" in known[:-1]:
        place = known.index("--model")
        model = {"model": known[place + 1]}
        del known[place : place + 2]
    try:
        given, defaults = vars(parser.parse_args(known)), vars(parser.parse_args([]))
    except ArgumentError as error:
        raise BadInput(f"vLLM does not take the value of {error.argument_name}") from None
    except (TypeError, ValueError):
        raise BadInput("vLLM's parser does not take one of its values") from None
    if given.get("model_tag"):
        model = {"model": given["model_tag"]}
    changed = (name for name in AVAILABLE & given.keys() if given[name] != defaults[name])
    return {name: _plain(given[name]) for name in sorted(changed)} | model


def _parser() -> Any:
    modules = (f"vllm.entrypoints.{place}" for place in _PLACES)
    home = next(m for m in modules if find_spec(m) and find_spec(f"{m}.cli_args"))
    parser = import_module(f"{home}.cli_args").make_arg_parser(FlexibleArgumentParser())

    def refuse(message: str) -> NoReturn:
        raise BadInput("vLLM's parser finds a word that belongs to no flag, or a value missing")

    parser.exit_on_error, parser.error = False, refuse
    return parser


def _plain(value: Any) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if type(value) in (bool, int, float, str) else str(value)
