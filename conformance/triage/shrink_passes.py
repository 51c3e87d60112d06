"""The shrinker's passes: simpler variants of a list of operations, the largest cuts first."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import MISSING, fields, replace
from typing import Any

from conformance.observation.clients import SIBLING
from conformance.trace.ops import Add, Finish, Named, Op, Step, fresh_ids, renamed

Ops = tuple[Op, ...]


def merged(ops: Ops) -> Ops:
    """The same transitions, with each run of steps as one operation."""
    result: list[Op] = []
    for op in ops:
        before = result[-1] if result else None
        if (
            isinstance(op, Step)
            and isinstance(before, Step)
            and replace(op, times=before.times) == before
        ):
            op = replace(op, times=before.times + op.times)
            result.pop()
        result.append(op)
    return tuple(result)


def _stem(request_id: str) -> str:
    """A burst's requests share the letters of their ID."""
    return request_id.rstrip("0123456789")


def only_about(ops: Ops, labels: Iterable[str]) -> Ops:
    stems = {_stem(re.split(f"[#/{SIBLING}]", label)[0]) for label in labels}
    return tuple(op for op in ops if not isinstance(op, Named) or _stem(op.id) in stems)


def _only_the_end(ops: Ops) -> Iterator[Ops]:
    """A trace ends at its failure, so what matters is most often near the end."""
    kept = 2
    while kept < len(ops):
        yield ops[-kept:]
        kept += (kept + 1) // 2


def _without_requests(ops: Ops) -> Iterator[Ops]:
    for stem in dict.fromkeys(_stem(op.id) for op in ops if isinstance(op, Add)):
        yield tuple(op for op in ops if not isinstance(op, Named) or _stem(op.id) != stem)


def _without_runs(size: int) -> Callable[[Ops], Iterator[Ops]]:
    return lambda ops: (ops[:start] + ops[start + size :] for start in range(0, len(ops), size))


def _with_other_ops(ops: Ops) -> Iterator[Ops]:
    """Replace a finish by steps, move steps so that they merge, or join two adds into a burst."""
    for index, op in enumerate(ops):
        before, after = ops[:index], ops[index + 1 :]
        candidates: list[Ops] = []
        if isinstance(op, Finish):
            candidates += [(*before, Step(times), *after) for times in (1, 2, 3, 5, 8, 16)]
        elif isinstance(op, Add) and after and isinstance(twin := after[0], Add):
            for kept in (op, twin):
                yield (
                    *before,
                    replace(kept, count=(op.count or 1) + (twin.count or 1)),
                    *after[1:],
                )
        if after and isinstance(op, Step) and not isinstance(after[0], Step):
            candidates.append((*before, after[0], op, *after[1:]))
        yield from (shorter for shorter in map(merged, candidates) if len(shorter) < len(ops))


def _smaller(value: int) -> Iterator[int]:
    yield from (small for small in (1, 2) if small < value)
    gap = value // 2
    while gap > 0:
        if value - gap > 2:
            yield value - gap
        gap //= 2


def _plainer_ops(op: Op) -> Iterator[Op]:
    for field in fields(op):
        value = getattr(op, field.name)
        if field.default is not MISSING and value != field.default:
            yield replace(op, **{field.name: field.default})
    for field in fields(op):
        value = getattr(op, field.name)
        for small in _smaller(value) if type(value) is int else ():
            plainer = replace(op, **{field.name: small})  # type: ignore[arg-type]
            yield plainer.with_prompt(plainer.prompt) if isinstance(plainer, Add) else plainer
    if isinstance(op, Add):
        yield from (plainer for _, plainer in op.without_keys())
        for place, length in enumerate(more := op.more_prompts):
            for fewer in ((), *zip(_smaller(length))):
                yield replace(op, more_prompts=(*more[:place], *fewer, *more[place + 1 :]))
        for place, inset in enumerate(insets := op.insets):
            smaller = ((replace(inset, tokens=tokens),) for tokens in _smaller(inset.tokens))
            for other in ((), *smaller):
                rest: Any = (*insets[:place], *other, *insets[place + 1 :])
                yield replace(op, images=rest) if op.images else replace(op, embeds=rest)


def _with_plainer_fields(ops: Ops) -> Iterator[Ops]:
    for index, op in enumerate(ops):
        for plainer in _plainer_ops(op):
            yield (*ops[:index], plainer, *ops[index + 1 :])


def _renamed(ops: Ops) -> Iterator[Ops]:
    ids, names = fresh_ids(), dict[str, str]()

    def rename(old: str) -> str:
        stem = _stem(old)
        if stem not in names:
            names[stem] = next(ids)
        return names[stem] + old[len(stem) :]

    yield tuple(renamed(op, rename) for op in ops)


PASSES: tuple[Callable[[Ops], Iterator[Ops]], ...] = (
    _only_the_end,
    _without_runs(8),
    _without_requests,
    _without_runs(2),
    _without_runs(1),
    _with_other_ops,
    _with_plainer_fields,
    _renamed,
)
