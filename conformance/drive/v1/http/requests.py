"""An add as the request that a client sends, if a route can carry it."""

import base64
import io
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from fastapi.encoders import jsonable_encoder

from conformance.drive.setup import Setup
from conformance.drive.v1 import front, images
from conformance.drive.v1.embeds import embedded_prompt
from conformance.drive.v1.http.bodies import Picture, Prompt, body_of, more_tokens
from conformance.errors import Unsupported
from conformance.observation.facts import Image
from conformance.observation.profile import Profile
from conformance.observation.tokens import IMAGE_TOKEN, SHARED_TOKENS, Tokens, telling
from conformance.trace.model import PRESETS
from conformance.trace.ops import Add
from conformance.trace.routes import CHAT, COMPLETIONS, GENERATE, REQUEST_ROUTES, path_of

_FIRST_CHARACTER = 0x4E00  # of token 0, in the presets' tokenizer
# The server decides these itself.
_NOT_SENT = ("detokenize", "skip_clone", "max_tokens", "extra_args")


class Request(NamedTuple):
    add: Add  # as it was fitted
    path: str
    body: dict[str, Any]


class Requests:
    def __init__(self, setup: Setup, engine: Any, profile: Profile, paths: set[str]) -> None:
        self._engine, self._profile, self._paths = engine, profile, paths
        self._has_text = setup.model in PRESETS and not engine.model_config.skip_tokenizer_init
        self._is_mixed = "tokenizer" in setup.settings
        pooler = engine.model_config.pooler_config
        self._pools_by_token = bool(pooler) and pooler.task == "token_embed"

    def carries(self, add: Add, tokens: Tokens) -> bool:
        """Any other request goes to `AsyncLLM`, as on the async front."""
        path = path_of(add, self._profile.pools)
        if add.needs_http:
            if not self._paths.issuperset((path, *REQUEST_ROUTES[path].then)):
                raise Unsupported(f"this server lacks {path}, or a route that follows it")
            if not self._has_text:
                raise Unsupported("a request with fields for HTTP takes a preset's tokenizer")
            return True
        has_more = add.params or add.skips_cache or add.is_scripted
        is_lacking = (
            path not in self._paths,
            add.resumable or self._engine.model_config.is_encoder_decoder,
            self._profile.pools and (add.per_token != self._pools_by_token or add.params),
            add.embeds and (path != COMPLETIONS or not add.has_no_text),
            add.images and (has_more or add.reports_hits or not self._is_text(add, tokens)),
        )
        return not any(is_lacking)

    def _is_text(self, add: Add, tokens: Tokens) -> bool:
        """Whether its tokens come back from their text."""
        special = [token for token in tokens if token < 8]
        places = [IMAGE_TOKEN] * sum(image.tokens for image in add.images)
        return self._has_text and not self._is_mixed and special == places

    def of(self, add: Add, tokens: Tokens, model: str) -> Request:
        profile = self._profile
        path, sampling = path_of(add, profile.pools), dict[str, object]()
        prompts = [self._prompt(tokens, add.images, add.says)]
        prompts += [self._prompt(each, (), add.says) for each in more_tokens(add)]
        if not (add.needs_http or profile.pools):
            # The server refuses a limit that the engine would cut to the model's length.
            room = max(1, profile.max_model_len - add.prompt)
            add = replace(add, max_tokens=min(add.max_tokens, room))
            sampling = self._sampling(add, path)
        body = body_of(add, path, prompts, model, sampling)
        if add.images:
            body["mm_processor_kwargs"] = images.ANY_SIZE
        if add.embeds:
            rows = embedded_prompt(tokens, add, self._engine.model_config)["prompt_embeds"]
            torch.save(rows, file := io.BytesIO())
            body |= {"prompt": None, "prompt_embeds": base64.b64encode(file.getvalue()).decode()}
        return Request(add, path, body)

    def _sampling(self, add: Add, path: str) -> dict[str, Any]:
        given = front.arguments_for(add, self._profile, self._engine)
        fields: dict[str, Any] = jsonable_encoder(given)
        if path == GENERATE:
            return {name: value for name, value in fields.items() if name != "skip_clone"}
        sent = {name: value for name, value in fields.items() if name not in _NOT_SENT}
        if extra := fields.get("extra_args"):
            sent["vllm_xargs"] = extra
        if path == CHAT and (likeliest := sent.pop("logprobs", None)):
            sent |= {"logprobs": True, "top_logprobs": likeliest}
        return sent

    def _prompt(self, tokens: Tokens, pictures: tuple[Image, ...], says: str) -> Prompt:
        if not self._has_text:
            return Prompt(tokens)
        told: Tokens = ()
        parts: list[str | Picture] = []
        if says:
            tokenizer = self._engine.get_tokenizer()
            told = telling(tokenizer.encode(says, add_special_tokens=False))
            parts.append("".join(tokenizer.convert_ids_to_tokens(told)))
        end = 0
        for image in pictures:
            parts += (self._text(tokens[end : image.at]), _picture(image))
            end = image.end
        return Prompt(told + tokens, [*parts, self._text(tokens[end:])])

    def _text(self, tokens: Tokens) -> str:
        """A character for each token."""
        high = SHARED_TOKENS if self._is_mixed else 0
        return "".join(chr(_FIRST_CHARACTER + (max(token, 8) | high)) for token in tokens)


def _picture(image: Image) -> Picture:
    images.picture_of(image).save(file := io.BytesIO(), "PNG")
    return Picture(base64.b64encode(file.getvalue()).decode(), images.name_of(image))
