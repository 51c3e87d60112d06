"""Extract the arguments of `vllm serve` from a shell command, a YAML array or a config file.

vLLM's own parser interprets them. They may hold API keys and tokens, so no error repeats one.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from conformance.drive.served import ServeLine
from conformance.errors import BadInput
from conformance.trace import values
from conformance.trace.document import MAX_BYTES
from conformance.trace.model import Settings

_EXPECTED = 'expected a file that exists, or a command with "vllm serve", as a line or an array'
_SHELL = re.compile(
    r"""\#.* | \d*>>?&?[ \t]*[^\s;&|]+ | (?P<end>[;&|]+) | (?P<word>
        (?: '[^']*' | "(?:\\[\s\S]|[^"\\])*" | \\. | \$\([^()]*\) | `[^`]*` | [^\s'"\\;&|] )+
    ) | (?P<open>\S)""",
    re.VERBOSE,
)
_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SERVE = re.compile(r"\bvllm\s+serve\b|\bvllm\.entrypoints\.[\w.]*api_server")
_IMAGE = re.compile(r"(.*/)?vllm-openai([:@].*)?")
_ARRAY = re.compile(r"\s*(\[|- |(command|args|env):)")
_END = ";"


def read_words(given: str) -> ServeLine:
    text = given.lstrip("\ufeff").strip()
    if not os.path.exists(path := os.path.expanduser(text.replace("\0", ""))):
        if re.fullmatch(r"[\w./~-]+\.ya?ml", text):
            raise BadInput(f"{text}: there is no such file")
        return _of_command(_normalised(text), Path())
    with values.at(text):
        content = _read(Path(path))
        if _is_command(content):
            return _of_command(content, Path(path).parent)
        words = ("serve", "--config", path)
        return ServeLine(words, {}, _settings(content), _cwd_and(Path(path).parent))


def _cwd_and(folder: Path) -> tuple[str, ...]:
    return os.getcwd(), str(folder.absolute())


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise BadInput(f"larger than the limit of {MAX_BYTES // 1024} KiB")
        return _normalised(raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput("not text; is it saved as UTF-8?") from None


def _normalised(text: str) -> str:
    return re.sub(r"\r+\n?", "\n", text).replace("\xa0", " ")


def _is_command(content: str) -> bool:
    bare = re.sub(r"(?m)(^|\s)#.*|^---$", "", content)
    is_table = re.match(r"""\s*(\{|["']?[\w .-]+["']?:\s)""", bare)
    return bool(_ARRAY.match(bare) or (not is_table and re.search(r"\bvllm\b", bare)))


def _yaml(text: str, loader: type[yaml.SafeLoader] | type[yaml.BaseLoader]) -> object:
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"line {line}: not valid YAML") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, RecursionError):
        raise BadInput("not valid YAML") from None


def _settings(content: str) -> Settings:
    """Normalise only what vLLM would refuse: capitals, stray spaces and quoted booleans."""
    if not isinstance(document := _yaml(content, yaml.SafeLoader), dict):
        raise BadInput("expected lines such as `max-model-len: 4096`")
    settings: Settings = {}
    for key, value in document.items():
        flag, dot, inner = str(key).strip().lstrip("-").partition(".")
        if isinstance(value, str) and not dot:
            value = value.strip()
            with suppress(BadInput):
                value = values.flag(value)
        settings[flag.lower() + dot + inner] = value
    return settings


def _of_command(text: str, folder: Path) -> ServeLine:
    is_array = _ARRAY.match(re.sub(r"(?m)^\s*(#.*|---)$", "", text))
    before, words = _split(_of_array(text) if is_array else list(_of_shell(text)))
    if _END in words:
        if _SERVE.search(" ".join(words[words.index(_END) :])):
            raise BadInput("it starts several servers; give one at a time")
        del words[words.index(_END) :]
    for flag, word in zip(["", *words], words, strict=False):
        is_value = flag.startswith("-") and "=" not in flag
        if word.startswith(("$", "`")) and not is_value:
            raise BadInput("a shell variable stands for the model or for flags; write them out")
    environment = {found[1]: found[2] for found in map(_ASSIGNMENT.fullmatch, before) if found}
    if "--config" not in words[:-1]:
        return ServeLine(tuple(words), environment, None, _cwd_and(folder))
    name = os.path.expanduser(words[words.index("--config") + 1])
    path = Path(name) if os.path.exists(name) else folder / name.replace("\0", "")
    with values.at("the file after its own --config"):
        return ServeLine(tuple(words), environment, _settings(_read(path)), _cwd_and(path.parent))


def _of_shell(text: str) -> Iterator[str]:
    """The shell words, without comments and redirections. A newline does not end the command."""
    text = re.sub(r"(?<=\s)\\[ \t]*(\n|$)", " ", text).replace("\\\n", "")
    for found in _SHELL.finditer(text):
        if found["open"]:
            raise BadInput("the command has a quote that is not closed, or a stray backslash")
        if found["end"]:
            yield _END
        elif found["word"]:
            try:
                yield " ".join(shlex.split(found["word"]))
            except ValueError:
                raise BadInput("the command has a quote that is not closed") from None


def _of_array(text: str) -> list[str]:
    """The words of a YAML array, or of a Kubernetes container's `env`, `command` and `args`."""
    given = _yaml(text.replace("\t", " "), yaml.BaseLoader)
    parts = given if isinstance(given, dict) else {"args": given}
    words = [word for key in ("command", "args") for word in values.many(parts.get(key, []))]
    named = [each for each in values.many(parts.get("env")) if isinstance(each, dict)]
    assignments = [f"{each.get('name')}={each.get('value')}" for each in named]
    if len(texts := [word for word in words if isinstance(word, str)]) < len(words):
        raise BadInput("an item of the array is not a word; put JSON in quotes")
    if not _SERVE.search(" ".join(texts)) and any(word.startswith("--") for word in texts):
        # Arguments with no program, as vLLM's Docker image takes them.
        texts = ["vllm", "serve", *texts[texts[0] == "serve" :]]
    return assignments + texts


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """What comes before the program, and its arguments."""
    for place, word in enumerate(words):
        rest = words[place + 1 :]
        if word.rpartition("/")[2] == "vllm" and rest[:1] == ["serve"]:
            return words[:place], rest
        if _SERVE.match(word) and " " not in word:
            return words[:place], rest
        if re.fullmatch(r"-[a-z]*c", word) and rest and _SERVE.search(rest[0]):  # sh -c "..."
            return _split([*words[:place], *_of_shell(rest[0]), *rest[1:]])
    for place in reversed(range(len(words))):
        if _IMAGE.fullmatch(words[place]):
            rest = words[place + 1 :]
            return words[:place], ["serve", *rest[rest[:1] == ["serve"] :]]
    raise BadInput(_EXPECTED)
