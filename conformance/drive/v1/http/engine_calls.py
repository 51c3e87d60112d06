"""Watch the calls that the app makes to `AsyncLLM`. The ledger takes each for a request."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from vllm import PoolingParams
from vllm.v1.engine.exceptions import EngineGenerateError

from conformance.drive.v1 import grammars
from conformance.drive.v1.http.connection import CURRENT, Connection
from conformance.observation.calls import AddRequest
from conformance.observation.clients import PASSED_ON, SIBLING, Exchange, Generation, Sample
from conformance.observation.events import Called, Failed
from conformance.observation.facts import DELTA, FINAL, OPAQUE, Image, RequestFacts
from conformance.observation.tokens import EMBEDDED_TOKEN
from conformance.probes import failures
from conformance.probes.v1.facts import OUTPUT_KINDS
from conformance.trace.ops import Add, facts_of

CLIENT: ContextVar[Any] = ContextVar("client", default=None)  # its `Conversation`
CALL: ContextVar["EngineCall | None"] = ContextVar("call", default=None)
_OF_CACHE = {"cached": "num_cached_tokens", "written": "num_cache_creation_tokens"}


class EngineCall:
    def __init__(self, client: Any, given: list[Any], named: dict[str, Any]) -> None:
        prompt, params, self.external_id = given
        add, number = client.add, len(client.calls)
        self.id = f"{add.id}{SIBLING}{number}" if number else add.id
        self.is_open, self.is_sent, self.has_failed = True, False, False
        self.has_raised = False
        self.may_be_rejected = add.needs_http  # by the core, with a reason
        self._client, self._samples, self._cache = client, dict[int, Sample](), dict[str, int]()
        tokens = tuple(prompt.get("prompt_token_ids") or ())
        self._tokens = tokens or (EMBEDDED_TOKEN,) * len(prompt.get("prompt_embeds", ()))
        adapter, priority = named.get("lora_request"), named.get("priority", 0)
        self._fields = {"priority": priority, "cache_salt": prompt.get("cache_salt")}
        self._fields["model"] = adapter and adapter.lora_name
        is_pooled = isinstance(params, PoolingParams)
        facts = facts_of(add)._replace(id=self.id, hangs_up=False)
        if not is_pooled:
            self._fields |= {name: getattr(params, name) for name in ("max_tokens", *PASSED_ON)}
            facts = facts._replace(outputs=OUTPUT_KINDS[params.output_kind])
        if add.needs_http:
            facts = _as_given(facts, add, prompt, None if is_pooled else params)._replace(
                prompt=len(self._tokens),
                priority=priority,
                adapter=adapter.lora_int_id if adapter else 0,
            )
        self.facts = facts._replace(outputs=FINAL) if is_pooled else facts

    @property
    def called(self) -> Called:
        """The app takes a whole answer from the engine whether or not its client reads."""
        reads = self._client.reads or self.facts.outputs == FINAL
        return Called(AddRequest(self.facts._replace(reads=reads)), self._tokens)

    @property
    def generation(self) -> Generation:
        samples = tuple(self._samples.get(child, Sample()) for child in range(self.facts.n))
        return Generation(
            self._tokens,
            self._fields,
            samples,
            self._cache,
            self.is_open,
            self.has_failed,
            self.has_raised,
        )

    def take(self, output: Any) -> None:
        self.is_open &= not output.finished
        for name, attribute in _OF_CACHE.items():
            if (count := vars(output).get(attribute)) is not None:
                self._cache.setdefault(name, count)
        if not isinstance(output.outputs, list) and (data := output.outputs.data).dim() == 1:
            self._samples[0] = Sample(vector=tuple(data.tolist()))
        for child in output.outputs if isinstance(output.outputs, list) else ():
            is_delta = self.facts.outputs == DELTA
            tokens, text, _, logprobs, *_ = (
                is_delta and self._samples.get(child.index)
            ) or Sample()
            scored = zip(child.token_ids, child.logprobs or (), strict=False)
            logprobs += tuple((top[token].logprob, len(top)) for token, top in scored)
            reason = child.finish_reason
            self._samples[child.index] = Sample(
                (*tokens, *child.token_ids), text + child.text, reason, logprobs, child.stop_reason
            )
            self.has_failed |= reason == "error"


def _as_given(facts: RequestFacts, add: Add, prompt: Any, params: Any) -> RequestFacts:
    """Only the app knows what such a request comes to."""
    places = prompt.get("mm_placeholders", {}).get("image", ())
    images = (
        Image(own.id, at.offset, at.length) for own, at in zip(add.images, places, strict=False)
    )
    salt = add.salt if prompt.get("cache_salt") else 0
    facts = facts._replace(
        params=OPAQUE, may_stop=True, is_held=True, images=tuple(images), salt=salt
    )
    if not params:
        return facts._replace(n=1, max_tokens=1)
    return facts._replace(
        n=params.n,
        max_tokens=params.max_tokens,
        stops_on_string=bool(params.stop),
        grammar=params.structured_outputs is not None,
    )


def failure_of(error: BaseException) -> Failed:
    """`AsyncLLM` wraps whatever it did not expect."""
    return failures.failed((isinstance(error, EngineGenerateError) and error.__cause__) or error)


def is_failed_grammar(error: BaseException) -> bool:
    return grammars.FAILURE in str(error)


def exchange_of(connection: Connection) -> Exchange:
    is_refused = 400 <= (connection.status or 0) < 500
    raised = None if is_refused else connection.raised
    return Exchange(
        connection.route,
        connection.sent or {},
        connection.status,
        connection.media_type,
        bytes(connection.body),
        connection.is_complete,
        connection.handler.done(),
        failure_of(raised) if raised else None,
        tuple(call.generation for call in connection.calls),
    )


def watch_calls(
    engine: Any,
    method: str,
    on_output: Callable[[EngineCall, Any], None],
    on_end: Callable[[EngineCall, Exception | None], None],
) -> None:
    """`on_end` hears of a call that ends before its last output, and of what it raised."""
    original = getattr(engine, method)
    signature = inspect.signature(original)

    async def watched(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        named = signature.bind(*args, **kwargs).arguments
        client, connection = CLIENT.get(), CURRENT.get()
        assert connection
        CALL.set(call := EngineCall(client, list(named.values())[:3], named))
        client.calls.append(call)
        connection.calls.append(call)
        try:
            async with aclosing(original(*args, **kwargs)) as outputs:
                async for output in outputs:
                    call.take(output)
                    on_output(call, output)
                    yield output
        except (Exception, asyncio.CancelledError, GeneratorExit) as error:
            if call.is_open:
                call.is_open, call.has_raised = False, isinstance(error, Exception)
                on_end(call, error if isinstance(error, Exception) else None)
            raise

    def watched_if_served(*args: Any, **kwargs: Any) -> Any:
        return (watched if CLIENT.get() else original)(*args, **kwargs)

    setattr(engine, method, watched_if_served)
