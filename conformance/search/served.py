"""How the requests of an example are sent over HTTP, and where they are held on their way."""

from dataclasses import replace
from random import Random
from typing import NamedTuple

from conformance.drive.surface import BodyFields, Values
from conformance.observation.calls import HOLDS
from conformance.observation.facts import CUMULATIVE, FINAL, encoded
from conformance.observation.profile import Feature, Profile
from conformance.trace.ops import Add
from conformance.trace.routes import REQUEST_ROUTES, SAYINGS

# Most clients use these, and most of the server's code is theirs.
_BUSIEST = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/embeddings")
# What shapes a response is drawn more often than what only goes on to the sampler.
_OF_RESPONSES = (
    *("logprob", "echo", "return_", "stop", "stream", "include", "tool", "beam"),
    *("special", "format", "trunca", "output", "messages", "input"),
)
_ROOM_TO_SAY = 40  # tokens


class Sending(NamedTuple):
    """Drawn in the supervisor, which has read the routes."""

    route: str
    body: str
    says: str


def draw_sendings(
    random: Random, fields: BodyFields, profile: Profile, favoured: frozenset[str], count: int
) -> list[Sending]:
    paths = [path for path in fields if REQUEST_ROUTES[path].pools == profile.pools]
    weights = [(1 + 2 * REQUEST_ROUTES[path].streams) * (1 + (path in _BUSIEST)) for path in paths]
    return [
        _sending(random, path, fields[path], profile, favoured)
        for path in (random.choices(paths, weights, k=count) if paths else ())
    ]


def _sending(
    random: Random, path: str, fields: dict[str, Values], profile: Profile, favoured: frozenset[str]
) -> Sending:
    names = sorted(fields)
    weights = [
        len(names) if name in favoured else 6 if any(map(name.count, _OF_RESPONSES)) else 1
        for name in names
    ]
    drawn = random.choices(names, weights, k=random.choice((0, 1, 2, 3, 4, 6))) if names else []
    says = ""
    if Feature.SPEECH in profile.features and random.random() < 0.7:
        parts = {kind: random.choice(SAYINGS[kind]) for kind in SAYINGS if random.random() < 0.6}
        says = "".join(parts.values())
        drawn += ["tools"] * ("calls" in parts and "tools" in fields)
    # vLLM refuses each of these alone.
    drawn += ["tools"] * ("tool_choice" in drawn and "tools" in fields)
    body = {name: random.choice(fields[name]) for name in drawn}
    if "top_logprobs" in body or "logprob_token_ids" in body:
        body |= (
            {"logprobs": random.choice(fields["logprobs"]) or True} if "logprobs" in fields else {}
        )
    if body.get("logprobs") is True and "top_logprobs" in fields and "top_logprobs" not in body:
        body["top_logprobs"] = random.choice((0, 1, 2))
    return Sending(path, encoded(body), says)


def as_sent(add: Add, sending: Sending, random: Random, profile: Profile) -> Add:
    route, limit = REQUEST_ROUTES[sending.route], profile.max_model_len
    says = sending.says if limit >= _ROOM_TO_SAY else ""
    # Mostly it fits. A prompt or a limit that does not is what ordinary clients send too.
    prompt = min(add.prompt, 4 if says else limit // 2) if random.random() < 0.9 else add.prompt
    answer = random.choice((3, 6, limit // 2 - 4, limit // 2 - 4)) if says else add.max_tokens
    answer = min(answer, limit - prompt) if random.random() < 0.9 else answer
    more: tuple[int, ...] = ()
    if route.takes_prompts and not route.then and random.random() < 0.5:
        more = tuple(random.choices((1, 2, 3, prompt, prompt, limit + 1), k=random.randint(1, 2)))
    outputs = FINAL if route.streams and random.random() < 0.3 else CUMULATIVE
    sent = Add(
        add.id,
        add.prompt,
        max(1, answer),
        n=min(2, profile.max_num_seqs) if random.random() < 0.2 and not route.pools else add.n,
        priority=add.priority,
        salt=add.salt,
        adapter=add.adapter * route.takes_adapters,
        prefix=add.prefix,
        reads=add.reads and random.random() > 0.08,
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
