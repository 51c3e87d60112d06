"""Read surface.toml: what we know of vLLM's settings, request fields and engine methods."""

import tomllib
from pathlib import Path
from typing import Any, Literal, NamedTuple

NONE = "None"  # TOML has no null, so it is spelled as on vLLM's command line


class Known(NamedTuple):
    by_hand: frozenset[str]
    values: dict[str, list[object]]
    left_out: dict[str, str]  # and why


class Method(NamedTuple):
    arguments: tuple[object, ...] = ()
    when: Literal["", "running", "at rest", "paused at rest", "adapters", "counting"] = ""
    may_refuse: bool = False
    discards: str = ""  # the part of its memory that the engine is without, until it wakes
    route: str = ""  # that the http front takes for it, as "GET /health"
    body: dict[str, object] = {}  # noqa: RUF012
    query: dict[str, object] = {}  # noqa: RUF012

    @property
    def path(self) -> str:
        return self.route.partition(" ")[2]


def with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: with_nulls(each) for name, each in value.items()}
    return (
        list(map(with_nulls, value))
        if isinstance(value, list)
        else None
        if value == NONE
        else value
    )


def known_from(section: dict[str, Any]) -> Known:
    reasons = {name: why for names, why in section["left_out"].items() for name in names.split()}
    return Known(frozenset(section["by_hand"].split()), section.get("values", {}), reasons)


_TABLE = tomllib.loads(Path(__file__).with_name("surface.toml").read_text("utf-8"))
SETTINGS, REQUEST_FIELDS, METHODS = (
    known_from(_TABLE[each]) for each in ("settings", "request_fields", "methods")
)
NOT_SETTINGS, ONLY_ON_SIM = (
    frozenset(_TABLE["settings"][each].split()) for each in ("not_settings", "only_on_sim")
)
CALLS = {name: Method(**row) for name, row in _TABLE["methods"]["calls"].items()}
_BY_TYPE = tomllib.loads(Path(__file__).with_name("engine_args.toml").read_text("utf-8"))
# Of each setting that any supported release has.
TYPES = {name: kind for kind, names in _BY_TYPE.items() for name in names.split()}
