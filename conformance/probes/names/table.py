"""Read table.toml, which lists every private name of vLLM's that we use."""

import tomllib
from pathlib import Path
from typing import NamedTuple


class Use(NamedTuple):
    unchecked: str  # what cannot be checked without the name
    can_follow: bool
    is_only_watched: bool


class Place(NamedTuple):
    module: str  # below vllm
    cls: str = ""

    def __str__(self) -> str:
        return ".".join(filter(None, ("vllm", *self)))


class Owner(NamedTuple):
    """A class or a module."""

    place: Place
    uses: dict[str, Use]


def _owner(key: str, rows: dict[str, str]) -> Owner:
    place = Place(rows.pop("in"), key) if "in" in rows else Place(key)
    uses = {
        name.rstrip("!?"): Use(unchecked, "!" not in name, "?" in name)
        for names, unchecked in rows.items()
        for name in names.split()
    }
    return Owner(place, uses)


_SECTIONS = tomllib.loads(Path(__file__).with_name("table.toml").read_text("utf-8"))
OWNERS = {key: _owner(key, rows) for key, rows in _SECTIONS.items()}
