"""Turn the outputs that a client gets into events."""

from collections.abc import Iterable
from typing import Any

from conformance.observation.events import Event, Output, Shown
from conformance.observation.facts import DELTA
from conformance.observation.plain import as_plain
from conformance.observation.tokens import Tokens

# Of a pooled vector. A wrong state moves all of them.
_COMPONENTS = 8


class OutputProbe:
    def __init__(self, events: list[Event]) -> None:
        self.events, self.is_shown = events, False
        # A delta has these only the first time.
        self._prompt_logprobs: dict[str, Any] = {}
        self._scored_rows: dict[str, int] = {}
        # For each request with delta outputs, each child's tokens and logprobs so far.
        self._deltas: dict[str, dict[int, tuple[Tokens, list[Any]]]] = {}

    def expect(self, request_id: str, kind: str) -> None:
        self.forget(request_id)
        if kind == DELTA:
            self._deltas[request_id] = {}

    def forget(self, request_id: str) -> None:
        self._deltas.pop(request_id, None)
        self._prompt_logprobs.pop(request_id, None)
        self._scored_rows.pop(request_id, None)

    def note(self, request_outputs: Iterable[Any], are_pooled: bool, as_id: str = "") -> None:
        """A server gives the engine IDs of its own. `as_id` is then ours."""
        if self.is_shown:
            request_outputs = list(request_outputs)
            self.events += (Shown("output", as_plain(each)) for each in request_outputs)
        if are_pooled:
            self.events += (_pooled(each, as_id or each.request_id) for each in request_outputs)
            return
        for output in request_outputs:
            name = as_id or output.request_id
            so_far = self._deltas.get(name)
            if so_far is not None and output.prompt_logprobs:
                self._prompt_logprobs[name] = output.prompt_logprobs
            # Older releases lack it, and refuse a request that asks for it.
            if (rows := vars(output).get("prompt_token_id_logprobs")) is not None:
                self._scored_rows[name] = len(rows)
            for child in output.outputs:
                tokens, logprobs = tuple(child.token_ids), child.logprobs or ()
                if so_far is not None:
                    # Joined as a client joins them, so that every kind gets the same checks.
                    earlier, earlier_logprobs = so_far.get(child.index, ((), []))
                    tokens, logprobs = earlier + tokens, [*earlier_logprobs, *logprobs]
                    so_far[child.index] = tokens, logprobs
                reason = child.finish_reason
                finished = output.finished and child is output.outputs[-1]
                given = Output(name, child.index, tokens, reason, finished)
                if reason:
                    of_prompt = self._prompt_logprobs.get(name, output.prompt_logprobs)
                    given = _completed(given, output, logprobs)._replace(
                        total_logprob=child.cumulative_logprob,
                        prompt_logprobs=_scored(of_prompt),
                        scored_rows=self._scored_rows.get(name, 0),
                    )
                self.events.append(given)


def _scored(places: Any) -> tuple[tuple[int, float] | None, ...] | None:
    """At each place, vLLM lists the prompt's own token first."""
    if places is None:
        return None
    firsts = (next(iter(top.items())) if top else None for top in places)
    return tuple(each and (each[0], each[1].logprob) for each in firsts)


def _completed(given: Output, output: Any, tops: Iterable[Any]) -> Output:
    logprobs = ({token: p.logprob for token, p in top.items()} for top in tops)
    echo = tuple(output.prompt_token_ids)
    # The oldest of V0's releases lack it. A V1 build that did would have been refused.
    cached = getattr(output, "num_cached_tokens", None)
    return given._replace(logprobs=tuple(logprobs), prompt=echo, cached=cached)


def _pooled(output: Any, name: str) -> Output:
    """It has no reason. One that was aborted is empty."""
    data = output.outputs.data[None]  # a score is one number
    rows = data.reshape(-1, data.shape[-1])[:, :_COMPONENTS].tolist() if data.numel() else ()
    reason, echo = "stop" if rows else "abort", tuple(output.prompt_token_ids)
    vectors = tuple(map(tuple, rows))
    return Output(name, 0, (), reason, output.finished, (), echo, vectors)
