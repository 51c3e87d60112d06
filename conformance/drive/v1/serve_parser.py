"""Hand a serve line to vLLM's own parser, whole.

Its errors quote what they refuse, which may be a key. So ours say only which flag is at fault.
"""

import re
import tempfile
from argparse import ArgumentError, Namespace
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from vllm.utils.argparse_utils import FlexibleArgumentParser

from conformance.drive.served import CONNECTOR, EVENTS, SPECULATION, ServeLine
from conformance.errors import BadInput

_PLACES = ("common", "launchers", "openai")
_AMBIGUOUS = "vLLM's parser finds the beginning of a flag that fits several"
# The others stay text, since to make a config of one may import a module that it names.
TABLES = (CONNECTOR, EVENTS, SPECULATION, "hf_overrides", "limit_mm_per_prompt", "pooler_config")


class Parsed(NamedTuple):
    given: dict[str, Any]  # what differs from the defaults
    defaults: dict[str, Any]
    choices: frozenset[str]  # the settings whose values are vLLM's own words


class _Parser(FlexibleArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, exit_on_error=False)

    def error(self, message: str) -> NoReturn:
        raise BadInput(_AMBIGUOUS)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, strangers = super().parse_known_args(args, namespace)
        if strangers:
            raise BadInput(_about_stranger(strangers[0], list(self._option_string_actions)))
        return namespace, strangers


def parse(line: ServeLine) -> Parsed:
    whole, serve = _parsers()
    # The two read a file differently: only the second knows which switches have an opposite.
    parser = whole if line.words[:1] == ("serve",) else serve
    words = list(line.words)
    with tempfile.TemporaryDirectory() as folder:
        try:
            if line.file is not None:
                words[words.index("--config") + 1] = _saved(line.file, Path(folder))
            found: Namespace = parser.parse_args(words)
        except ArgumentError as error:
            raise BadInput(_about_value(error.argument_name)) from None
        except SystemExit:
            raise BadInput("it asks for help, and starts no server") from None
        except BadInput:
            raise
        except Exception:  # noqa: BLE001 - a traceback would show its message
            raise BadInput(
                "it names no model where vLLM looks for one, or vLLM cannot read one of its values"
            ) from None
    defaults = vars(serve.parse_args([]))
    given = {name: value for name, value in vars(found).items() if value != defaults[name]}
    if tag := given.pop("model_tag", None):
        given["model"] = tag
    elif "--model" in (word.partition("=")[0] for word in words) or "model" in (line.file or ()):
        given["model"] = found.model  # it may be vLLM's default
    return Parsed(given, defaults, frozenset(each.dest for each in serve._actions if each.choices))


def switched_off_in_file(line: ServeLine) -> Iterator[str]:
    """The settings for which the file says `false`. vLLM may not have listened."""
    return (key.replace("-", "_") for key, value in (line.file or {}).items() if value is False)


def _saved(settings: dict[str, object], folder: Path) -> str:
    # vLLM brings this library, which no other module on its side may count on.
    text = import_module("yaml").safe_dump(settings, sort_keys=False)
    (path := folder / "serve.yaml").write_text(text)
    return str(path)


@cache
def _parsers() -> tuple[Any, Any]:
    """That of `vllm`, and that of its command `serve`."""
    modules = (f"vllm.entrypoints.{place}" for place in _PLACES)
    home = next(m for m in modules if find_spec(m) and find_spec(f"{m}.cli_args"))
    whole = _Parser()
    serve = whole.add_subparsers().add_parser("serve")
    import_module(f"{home}.cli_args").make_arg_parser(serve)
    for action in serve._actions:
        if action.type and action.dest not in TABLES:
            action.type = partial(_unless_table, action.type)
    return whole, serve


def _unless_table(convert: Callable[[str], object], value: str) -> object:
    return value if value.lstrip().startswith("{") else convert(value)


def _about_stranger(word: str, flags: list[str]) -> str:
    if not word.startswith("--"):
        return "vLLM's parser finds a word that belongs to no flag"
    name = word.partition("=")[0]
    # A value may have been run into its flag.
    is_only_name = re.fullmatch(r"-(-[a-z]{1,14})+", name) and not name.startswith(tuple(flags))
    nearest = get_close_matches(name[:100], flags, n=1, cutoff=0.5)
    hint = f"; did you mean {nearest[0]}?" if nearest else ""
    return f"{name if is_only_name else 'one of its words'} is not a flag of vllm serve{hint}"


def _about_value(flags: str | None) -> str:
    if not flags:
        return _AMBIGUOUS
    action = _parsers()[1]._option_string_actions.get(flags.partition("/")[0])
    choices = ", ".join(map(str, action.choices)) if action and action.choices else ""
    return f"the value of {flags} is missing, or vLLM does not take it" + (
        f"; choose from {choices}" if choices else ""
    )
