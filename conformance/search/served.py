"""How the requests of an example are sent over HTTP, and where they are held on their way."""

from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

from conformance.drive.surface import Document, Schema, reaches_out
from conformance.observation.calls import HOLDS
from conformance.observation.facts import CUMULATIVE, FINAL, encoded
from conformance.observation.profile import Feature, Profile
from conformance.search import json_values
from conformance.trace.model import Settings
from conformance.trace.ops import Add
from conformance.trace.routes import BODY_FIELDS, REQUEST_ROUTES, SAYINGS
from conformance.trace.surface import with_nulls

# Most clients use these, and most of the server's code is theirs.
_BUSIEST = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/embeddings")
# What shapes a response is drawn more often than what only goes on to the sampler.
_MOST_USED = (
    *("logprobs", "include", "stop", "echo", "tool_choice", "temperature"),
    *("sampling_params", "output_mode", "messages", "input"),
)
_OF_RESPONSES = (
    *("logprob", "echo", "return_", "stop", "stream", "include", "tool", "beam", "max_"),
    *("special", "format", "trunca", "output", "reasoning", "system", "top_n", "dimension"),
)
_FROM_SCHEMA = 0.3  # of the draws of a field for which routes.toml has values
_ROOM_TO_SAY = 40  # tokens


class Server(NamedTuple):
    profile: Profile
    settings: Settings


class Sending(NamedTuple):
    """Drawn in the supervisor, which has read the routes."""

    route: str
    body: str
    says: str


def draw_sendings(
    random: Random, document: Document, server: Server, favoured: frozenset[str], count: int
) -> list[Sending]:
    served = filter(server.profile.paths.__contains__, document.bodies)
    paths = [path for path in served if REQUEST_ROUTES[path].pools == server.profile.pools]
    weights = [(1 + 3 * REQUEST_ROUTES[path].streams) * (1 + (path in _BUSIEST)) for path in paths]
    return [
        _sending(random, path, document, server, favoured)
        for path in (random.choices(paths, weights, k=count) if paths else ())
    ]


def fields_of(path: str, document: Document) -> dict[str, Schema]:
    """Those that are drawn."""
    kinds = json_values.alternatives(document.bodies[path], document.named)
    return {
        name: schema
        for kind in kinds
        for name, schema in kind.get("properties", {}).items()
        if _listed(path, name)
        or not (name in BODY_FIELDS.by_hand or name in BODY_FIELDS.left_out or reaches_out(name))
    }


def _listed(path: str, name: str) -> list[object]:
    values = BODY_FIELDS.values
    return values.get(f"{REQUEST_ROUTES[path].dialect}.{name}") or values.get(name, [])


def _value(random: Random, path: str, name: str, schema: Schema, document: Document) -> Any:
    is_history = name in ("messages", "input") and REQUEST_ROUTES[path].streams
    is_closed = reaches_out(name) or (name in BODY_FIELDS.by_hand and not is_history)
    if (listed := _listed(path, name)) and (is_closed or random.random() > _FROM_SCHEMA):
        return with_nulls(random.choice(listed))
    return json_values.draw(random, schema, document.named)


def _sending(
    random: Random, path: str, document: Document, server: Server, favoured: frozenset[str]
) -> Sending:
    def share(name: str) -> float:
        if name == "input" and server.profile.pools:
            return 0.02
        if name in favoured or name in _MOST_USED:
            return 0.4
        return 0.1 if any(map(name.count, _OF_RESPONSES)) else 0.02

    fields, richness = fields_of(path, document), random.choice((0.3, 1.0, 1.5))
    drawn = [name for name in fields if random.random() < richness * share(name)]
    says = _saying(random, server, "tools" in fields)
    if "tool_call_parser" not in server.settings and random.random() < 0.9:
        fields = {name: values for name, values in fields.items() if "tool" not in name}
        drawn = [name for name in drawn if name in fields]
    # vLLM refuses a choice of tool with no tools, and these two with no logprobs.
    if "tools" in fields and ("tool_choice" in drawn or "{" in says):
        drawn.append("tools")
    body = {name: _value(random, path, name, fields[name], document) for name in drawn}
    if "logprobs" in fields and not body.keys().isdisjoint(("top_logprobs", "logprob_token_ids")):
        body["logprobs"] = True if "top_logprobs" in fields else 2
    if body.get("logprobs") is True and "top_logprobs" in fields:
        body.setdefault("top_logprobs", random.choice((0, 1, 2)))
    return Sending(path, encoded(body), says)


def _saying(random: Random, server: Server, takes_tools: bool) -> str:
    if Feature.SPEECH not in server.profile.features or random.random() < 0.2:
        return ""
    shares = {
        "thought": 0.9 if "reasoning_parser" in server.settings else 0.1,
        "text": 0.6,
        "calls": 0.7 * takes_tools,
    }
    return "".join(random.choice(SAYINGS[k]) for k in SAYINGS if random.random() < shares[k])


def as_sent(add: Add, sending: Sending, random: Random, profile: Profile) -> Add:
    route, limit = REQUEST_ROUTES[sending.route], profile.max_model_len
    says = sending.says if limit >= _ROOM_TO_SAY else ""
    # Mostly it fits. A prompt or a limit that does not is what ordinary clients send too.
    prompt = min(add.prompt, 4 if says else limit // 2) if random.random() < 0.9 else add.prompt
    answer = (
        random.choice((random.randint(1, 16), *[limit // 2 - 4] * 2)) if says else add.max_tokens
    )
    answer = min(answer, limit - prompt) if random.random() < 0.9 else answer
    outputs = FINAL if route.streams and random.random() < 0.3 else CUMULATIVE
    more: tuple[int, ...] = ()
    if route.takes_prompts and (outputs == FINAL or not route.then) and random.random() < 0.5:
        more = tuple(random.choices((1, 2, 3, prompt, prompt, limit + 1), k=random.randint(1, 2)))
    # One that does not read gets many tokens in one delta.
    sent = Add(
        add.id,
        add.prompt,
        max(1, answer),
        n=min(2, profile.max_num_seqs) if random.random() < 0.2 and not route.pools else add.n,
        priority=add.priority,
        salt=add.salt,
        adapter=add.adapter * route.takes_adapters,
        prefix=add.prefix,
        reads=add.reads and random.random() > (0.25 if says else 0.08),
        outputs=outputs,
        images=add.images if route.takes_images and not more else (),
        hang_up_after=random.randrange(20) if add.hangs_up or random.random() < 0.06 else None,
        route=sending.route,
        body=sending.body,
        more_prompts=more,
        as_text=random.random() < 0.5,
        says=says,
        request_id="shared" if random.random() < 0.1 else "",
        twice=bool(route.like or (route.streams and outputs != FINAL)) and random.random() < 0.8,
    )
    return sent.with_prompt(max(1, prompt))


def as_held(add: Add, random: Random) -> Add:
    return replace(add, held_at=random.choice(HOLDS), held_after=random.choice((0, 0, 0, 1, 2)))
