"""Write a trace's operations as calls to an engine (`parts.client`) or scheduler (`parts.core`)."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from conformance.export.assemble import Piece
from conformance.export.literals import keywords, literal, packed
from conformance.observation.profile import Profile
from conformance.trace.ops import (
    Abort,
    Add,
    Append,
    Finish,
    Op,
    Pause,
    ResetPrefixCache,
    Resume,
    Step,
)

_DEFAULTS = {"n": 1, "priority": 0, "stop_after": None, "resumable": False, "salt": 0}
TOKEN = 7  # what `parts.core` samples. Each prompt repeats one token with a higher ID.


def options_of(add: Add) -> dict[str, Any]:
    """The request's optional fields that differ from their defaults."""
    add = replace(add, stop_after=add.stops_at)
    return {name: value for name in _DEFAULTS if (value := getattr(add, name)) != _DEFAULTS[name]}


def has_call(op: Op) -> bool:
    match op:
        case Add():
            plain = Add(op.id, op.prompt, op.max_tokens, op.count, prefix=op.prefix)
            return replace(op, stop_after=op.stops_at) == replace(plain, **options_of(op))
        case Step():
            return not op.hold
        case Abort():
            return op == Abort(op.id)
        case Pause():
            return op == Pause()
    return isinstance(op, Finish | Append | ResetPrefixCache) or op == Resume()


def for_client(ops: tuple[Op, ...], profile: Profile) -> Piece:
    lines = []
    for op in ops:
        indent = ""
        if isinstance(op, Add) and op.count is not None:
            lines.append(f"for name in ({literal(op.id)} + str(i) for i in range({op.count})):")
            indent += "    "
        if isinstance(op, Add | Append) and not profile.admits(op.prompt):
            lines.append(f"{indent}with suppress(Exception):  # vLLM may refuse this length")
            indent += "    "
        lines.append(indent + _client_call(op))
    return Piece("\n".join(lines), frozenset({("contextlib", "suppress")}))


def _client_call(op: Op) -> str:
    match op:
        case Add():
            name = literal(op.id) if op.count is None else "name"
            prompt = f"tokens({name}, {op.prompt})"
            if op.prefix:
                prompt = f"run.sharing({literal(op.prefix.of)}, {op.prefix.tokens}, {prompt})"
            options = keywords({"max_tokens": op.max_tokens, **options_of(op)})
            return f"run.add({name}, {prompt}, {', '.join(options)})"
        case Append():
            limit = f", max_tokens={op.max_tokens}" if op.max_tokens else ""
            return f"run.more_input({literal(op.id)}, {op.prompt}{limit})"
        case ResetPrefixCache():
            offloaded = ", reset_connector=True" if op.offloaded else ""
            return f"run.engine.reset_prefix_cache(reset_running_requests={op.force}{offloaded})"
        case Pause() | Resume():
            return f"run.pause({isinstance(op, Pause)})"
        case Abort():
            return f"run.abort({literal(op.id)})"
    return _stepping(op)


def _stepping(op: Op) -> str:
    match op:
        case Step():
            return "run.step()" if op.times == 1 else f"run.step({op.times})"
        case Finish():
            return f"run.finish({literal(op.id)})"
    raise AssertionError("`has_call` has left this operation out")


class ForScheduler:
    """Calls for a bare scheduler: each child of `n` is a request, and prompts are literal."""

    def __init__(self, ops: tuple[Op, ...], profile: Profile) -> None:
        self._adds: dict[str, Add] = {}
        self._prompts: dict[str, list[int]] = {}
        self._own_tokens: dict[str, int] = {}
        # Children share an arrival time, which the priority policy uses to break ties.
        self._has_ties = any(isinstance(op, Add) and op.n > 1 for op in ops)
        self._arrivals = 0
        admitted = (o for o in ops if not isinstance(o, Add | Append) or profile.admits(o.prompt))
        lines = [line for op in admitted for line in self._lines(op)]
        imports = {("vllm", "SamplingParams"), ("vllm.v1.core.sched.interface", "PauseState")}
        self.piece = Piece("\n".join(lines), frozenset(imports))

    def _lines(self, op: Op) -> Iterator[str]:
        match op:
            case Add():
                for add in op.singles():
                    self._adds[add.id], self._prompts[add.id] = add, self._prompt_of(add)
                    yield from self._added(add, self._prompts[add.id])
            case Append():
                if (session := self._adds.get(op.id)) and session.resumable:
                    more = [self._token_of(f"{op.id}+{self._arrivals}")] * op.prompt
                    yield from self._added(session.continued_by(op), more)
            case Abort():
                yield f"run.abort({', '.join(map(literal, self._names_of(op.id)))})"
            case Finish():
                yield from (_stepping(Finish(name)) for name in self._names_of(op.id))
            case ResetPrefixCache():
                yield f"run.scheduler.reset_prefix_cache(reset_running_requests={op.force})"
            case Pause() | Resume():
                state = "PAUSED_ALL" if isinstance(op, Pause) else "UNPAUSED"
                yield f"run.scheduler.set_pause_state(PauseState.{state})"
            case _:
                yield _stepping(op)

    def _names_of(self, name: str) -> list[str]:
        children = self._adds[name].n if name in self._adds else 1
        return [f"{child}_{name}" for child in range(children)] if children > 1 else [name]

    def _token_of(self, name: str) -> int:
        return self._own_tokens.setdefault(name, 10 + len(self._own_tokens))

    def _prompt_of(self, add: Add) -> list[int]:
        shared: list[int] = []
        if prefix := add.prefix:
            if other := self._adds.get(prefix.of):
                shared = self._prompts[other.id] + [TOKEN] * other.max_tokens
            shared = (shared + [self._token_of(prefix.of)] * prefix.tokens)[: prefix.tokens]
        return (shared + [self._token_of(add.id)] * add.prompt)[: add.prompt]

    def _added(self, add: Add, prompt: list[int]) -> Iterator[str]:
        params: dict[str, object] = {"max_tokens": add.max_tokens}
        if add.stops_at:
            params |= {"min_tokens": add.stops_at, "stop_token_ids": [TOKEN]}
        self._arrivals += 1
        more: dict[str, object] = {
            "priority": add.priority,
            "resumable": add.resumable,
            "cache_salt": add.salt and str(add.salt),
            "arrival_time": self._has_ties and self._arrivals,
        }
        arguments = (
            " + ".join(f"[{token}] * {len(list(alike))}" for token, alike in groupby(prompt)),
            f"SamplingParams({', '.join(keywords(params))})",
            *keywords({name: value for name, value in more.items() if value}),
        )
        for name in self._names_of(add.id):
            yield packed("    run.add(", (literal(name), *arguments), ")").replace("\n    ", "\n")[
                4:
            ]
