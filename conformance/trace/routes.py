"""The routes that a trace's requests take, and what routes.toml knows of the others."""

import tomllib
from pathlib import Path
from typing import NamedTuple

from conformance.trace.ops import Add
from conformance.trace.surface import known_from

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GENERATE, POOLING = "/inference/v1/generate", "/pooling"
MODEL = "model"
# It adds nothing, so a prompt with one message has the tokens that the trace gave it.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['content'] is string %}{{ message['content'] }}{% elif message['content'] %}"
    "{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<|image_pad|>' }}{% endfor %}{% endif %}"
    "{% for call in message['tool_calls'] or [] %}{{ call['function']['name'] }}{% endfor %}"
    "{% endfor %}"
)


class Route(NamedTuple):
    dialect: str  # how its body holds prompts and limits
    streams: bool = False
    takes_prompts: bool = False  # several
    takes_images: bool = False
    takes_adapters: bool = True
    pools: bool = False
    like: str = ""  # the route that gives the same answer in one request
    then: tuple[str, ...] = ()  # those to which a client takes its response


_TABLE = tomllib.loads(Path(__file__).with_name("routes.toml").read_text("utf-8"))
REQUEST_ROUTES = {name: Route(**row) for name, row in _TABLE["requests"].items()}
ROUTES, BODY_FIELDS = known_from(_TABLE["routes"]), known_from(_TABLE["fields"])
SERVER_FLAGS: dict[str, list[object]] = _TABLE["flags"]
SAYINGS: dict[str, list[str]] = _TABLE["sayings"]


def path_of(add: Add, pools: bool) -> str:
    if add.route:
        return add.route
    if pools:
        return POOLING
    if add.images:
        return CHAT
    return GENERATE if add.params or add.skips_cache or add.is_scripted else COMPLETIONS


def route_of(add: Add, pools: bool) -> Route:
    return REQUEST_ROUTES[path_of(add, pools)]
