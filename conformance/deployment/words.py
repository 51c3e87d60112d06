"""A `vllm serve` configuration, as the words of its command line.

It may hold keys and tokens, so no error here repeats a value.
"""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from conformance.trace import values
from conformance.trace.errors import BadInput


class Words(NamedTuple):
    words: tuple[str, ...]
    folder: Path  # a model's path may be relative to this


def read_words(given: str) -> Words:
    if given.split()[:2] != ["vllm", "serve"]:
        if given.split()[:1] == ["vllm"] or " --" in given:
            raise BadInput('expected a YAML file, or a command that begins "vllm serve"')
        return Words(tuple(_of_file(Path(given))), Path(given).parent)
    try:
        words = shlex.split(given.replace("\r\n", "\n").replace("\\\n", " "))[2:]
    except ValueError as error:
        raise BadInput(f"the command cannot be split into words: {error}") from None
    words = [part for word in words for part in _apart(word)]
    if words and not words[0].startswith("-"):
        words.insert(0, "--model")
    if "--config" not in words[:-1]:
        return Words(tuple(words), Path())
    place = words.index("--config")
    path = Path(words[place + 1])
    # As in vLLM, the command line goes before the file.
    return Words((*_of_file(path), *words[:place], *words[place + 2 :]), path.parent)


def _apart(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--config=") else [word]


def _of_file(path: Path) -> Iterator[str]:
    with values.at(str(path)):
        try:
            document = yaml.safe_load(path.read_bytes())
        except OSError as error:
            raise BadInput(f"cannot be read: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise BadInput(f"line {line}: not valid YAML") from None
        except (yaml.YAMLError, ValueError, RecursionError):
            raise BadInput("not valid YAML; is it saved as UTF-8?") from None
        if not isinstance(document, dict):
            raise BadInput("expected lines such as `max-model-len: 4096`")
        named = values.table({str(key).lstrip("-"): value for key, value in document.items()})
    for name, value in named.items():
        yield from _of_setting(name.replace("_", "-"), value)


def _of_setting(name: str, value: object) -> list[str]:
    if (spelled := str(value).strip().lower()) in ("true", "false"):
        if spelled == "true":
            return [f"--{name}"]
        return [] if name.startswith("no-") else [f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(_word, value)] if value else []
    return [] if value is None else [f"--{name}={_word(value)}"]


def _word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value).strip()
