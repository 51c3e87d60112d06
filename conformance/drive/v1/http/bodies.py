"""The body of an add's request, in each route's dialect."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from conformance.observation.facts import FINAL, decoded
from conformance.observation.tokens import Tokens
from conformance.trace.ops import Add, tokens_of
from conformance.trace.routes import REQUEST_ROUTES

_LIMITS = {"chat": "max_completion_tokens", "responses": "max_output_tokens"}
_WITH_N = ("completion", "chat", "batch", "tokens")
_OF_HISTORY = ("messages", "input")


class Picture(NamedTuple):
    png: str  # in base64
    name: str | None  # that its client gives it

    @property
    def url(self) -> str:
        return f"data:image/png;base64,{self.png}"


class Prompt(NamedTuple):
    tokens: Tokens
    parts: Sequence[str | Picture] = ()  # the same as text, where there is a tokenizer that we know

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


def more_tokens(add: Add) -> Iterator[Tokens]:
    for number, length in enumerate(add.more_prompts, 1):
        yield tokens_of(f"{add.id}+{number}", length)


def body_of(
    add: Add, path: str, prompts: Sequence[Prompt], model: str, sampling: Mapping[str, object]
) -> dict[str, Any]:
    """`sampling` has those of vLLM's own fields that the add's other keys stand for."""
    route, extra = REQUEST_ROUTES[path], dict(decoded(add.body))
    dialect = route.dialect
    body = {"model": model, **_prompts_in(dialect, prompts, add.as_text or bool(add.says))}
    for key in _OF_HISTORY:
        if isinstance(body.get(key), list) and isinstance(extra.get(key), list):
            body[key] = [*extra.pop(key), *body[key]]
    if add.priority and dialect != "messages":
        body["priority"] = add.priority
    if add.salt:
        body["cache_salt"] = str(add.salt)
    if route.pools or dialect == "labels":
        return body | extra
    options: dict[str, object] = {_LIMITS.get(dialect, "max_tokens"): add.max_tokens}
    options["temperature"] = float(add.n > 1)
    if dialect in _WITH_N and add.n > 1:
        options |= {"n": add.n, "seed": 0}
    options |= sampling
    if dialect == "tokens":
        options = {"sampling_params": options | extra.pop("sampling_params", {})}
    if route.streams and add.outputs != FINAL:
        options["stream"] = True
        if dialect in _WITH_N:
            options["stream_options"] = {"include_usage": True}
    else:
        extra.pop("stream_options", None)
    return body | options | extra


def as_whole(body: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in body.items() if key not in ("stream", "stream_options")}


def _prompts_in(dialect: str, prompts: Sequence[Prompt], as_text: bool) -> dict[str, Any]:
    first, texts = prompts[0], [each.text for each in prompts]
    given = texts if as_text else [list(each.tokens) for each in prompts]
    one_or_all = given if len(given) > 1 else given[0]
    match dialect:
        case "completion":
            return {"prompt": one_or_all}
        case "tokens":
            return {"token_ids": list(first.tokens)}
        case "input" if all(isinstance(part, str) for part in first.parts):
            return {"input": one_or_all}
        case "texts":
            return {"texts": texts}
        case "labels":
            return {"query": given[0], "items": given[1:] or given, "label_token_ids": [8, 9]}
        case "score":
            return {"queries": texts[0], "documents": texts[1:] or texts}
        case "rerank":
            return {"query": texts[0], "documents": texts[1:] or texts}
        case "batch":
            return {"messages": [[_message("chat", each)] for each in prompts]}
        case _:
            return {_OF_HISTORY[dialect == "responses"]: [_message(dialect, first)]}


def _message(dialect: str, prompt: Prompt) -> dict[str, object]:
    if all(isinstance(part, str) for part in prompt.parts):
        return {"role": "user", "content": prompt.text}
    return {"role": "user", "content": [_part(dialect, each) for each in prompt.parts if each]}


def _part(dialect: str, part: str | Picture) -> dict[str, object]:
    if isinstance(part, str):
        return {"type": "input_text" if dialect == "responses" else "text", "text": part}
    if dialect == "responses":
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    if dialect == "messages":
        source = {"type": "base64", "media_type": "image/png", "data": part.png}
        return {"type": "image", "source": source}
    named = {"uuid": part.name} if part.name else {}
    return {"type": "image_url", "image_url": {"url": part.url}, **named}
