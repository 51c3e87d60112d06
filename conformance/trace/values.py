"""Values as people type them: quoted numbers, stray spaces, any case."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from conformance.check.invariants import INVARIANTS
from conformance.errors import BadInput, shown, unknown
from conformance.trace.model import ALL_PRESETS, PRESETS

_WHOLE = re.compile(r"[+-]?[0-9]{1,18}(?:\.0*)?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SPAN = re.compile(r"([0-9]+(?:\.[0-9]+)?)(sec|min|s|m|h|d|$)")
OWN_INVARIANT = re.compile(r"x-[a-z0-9-]{1,60}")  # a user's, from a plugin
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@contextmanager
def at(place: str) -> Iterator[None]:
    """Put `place` before the message of any bad input found inside."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def whole(value: object, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, int) and abs(value) >= 10**18:
        raise BadInput("the number is too large")
    if not isinstance(value, int | float | str) or not _WHOLE.fullmatch(str(value).strip()):
        raise BadInput(f"expected a whole number, got {shown(value)}")
    number = int(str(value).partition(".")[0])
    if least is not None and number < least:
        raise BadInput(f"must be at least {least}, got {number}")
    if most is not None and number > most:
        raise BadInput(f"{number:,} is over the limit of {most:,}")
    return number


def number(value: str, least: float, most: float) -> float:
    with suppress(ValueError):
        if least <= (amount := float(value)) <= most:
            return amount
    raise BadInput(f"expected a number from {least:g} to {most:g}, got {shown(value)}")


def flag(value: object) -> bool:
    spelled = str(value).strip().lower() if isinstance(value, bool | str) else ""
    if spelled not in ("true", "false"):
        raise BadInput(f"expected true or false, got {shown(value)}")
    return spelled == "true"


def text(value: object) -> str:
    if not isinstance(value, str):
        raise BadInput(f"expected text in quotes, got {shown(value)}")
    return value.strip()


def request_id(value: object) -> str:
    name = str(whole(value)) if type(value) is int else text(value)
    if not 0 < len(name) <= 256:
        raise BadInput("an ID has 1 to 256 characters")
    return unicodedata.normalize("NFC", name).replace("\xa0", " ")


def choice(value: object, what: str, valid: Collection[str]) -> str:
    name = text(value).lower()
    if name not in valid:
        raise BadInput(unknown(what, text(value), valid))
    return name


def table(value: object, keys: Collection[str] | None = None) -> dict[str, object]:
    """A table with its keys tidied. Where `keys` is given, any other key is refused."""
    if not isinstance(value, dict):
        raise BadInput(f"expected a table, got {shown(value)}")
    tidy: dict[str, object] = {}
    for key, item in value.items():
        name = key.strip().lower().replace("-", "_")
        if keys is not None and name not in keys:
            raise BadInput(unknown("key", key, keys))
        if name in tidy:
            raise BadInput(f"{shown(name)} is given twice")
        tidy[name] = item
    return tidy


def existing_folder(name: str) -> Path | None:
    """By `os.path`, which does not raise for an unknown user, a NUL or a folder closed to us."""
    expanded = name if "\0" in name else os.path.expanduser(name)
    return Path(expanded).resolve() if os.path.isdir(expanded) else None


def model(value: object) -> str:
    """A preset's name, a folder's absolute path or a hub ID."""
    name = text(value)
    if name.lower() in PRESETS:
        return name.lower()
    if folder := existing_folder(name):
        if not os.path.isfile(folder / "config.json"):
            raise BadInput(f"the model folder {shown(name)} has no config.json")
        return str(folder)
    if _HUB_ID.fullmatch(name):
        return name
    if "/" in name:
        raise BadInput(f"the model folder {shown(name)} does not exist")
    raise BadInput(f"{unknown('model', name, PRESETS)} (or give a folder, or a hub ID: org/name)")


def models(value: str) -> tuple[str, ...]:
    """One model, or several with commas between."""
    is_folder = existing_folder(value.strip())
    names = [value] if is_folder else value.split(",")
    chosen = (ALL_PRESETS if name.strip().lower() == ALL_PRESETS else model(name) for name in names)
    return tuple(dict.fromkeys(chosen))


def seconds(value: str) -> float:
    """A span of time: 90, 90s, 10m, 1.5h or 1h30m."""
    spelled = "".join(value.lower().split())
    parts = _SPAN.findall(spelled)
    total = sum(float(number) * _UNITS[unit[:1]] for number, unit in parts)
    if "".join(map("".join, parts)) != spelled or not 0 < total < 10**9:
        raise BadInput(f"expected a time above zero, such as 90s, 10m or 8h, got {shown(value)}")
    return total


def invariant(value: object) -> str:
    name = text(value).lower()
    return name if OWN_INVARIANT.fullmatch(name) else choice(value, "invariant", INVARIANTS)


def many(given: object) -> list[object]:
    return given if isinstance(given, list) else [given]


def ranges(given: object) -> tuple[str, ...]:
    spellings = tuple(map(text, many(given)))
    for spelled in spellings:
        try:
            SpecifierSet(spelled)
        except InvalidSpecifier:
            raise BadInput(
                f"{shown(spelled)} is not a version specifier such as '>=0.6.5,<=0.7.3'"
            ) from None
    return spellings
