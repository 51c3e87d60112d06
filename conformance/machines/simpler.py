"""Simpler variants of a list of operations, boldest first."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace

from conformance.machines.client import fresh_ids
from conformance.trace.ops import Abort, Add, Append, Finish, Op, Prefix, Step

Ops = tuple[Op, ...]
_Named = Add | Abort | Finish | Append


def merged(ops: Ops) -> Ops:
    """The same transitions, with each run of steps as one operation."""
    result: list[Op] = []
    for op in ops:
        if isinstance(op, Step) and result and isinstance(result[-1], Step):
            op = Step(result.pop().times + op.times)  # type: ignore[union-attr]
        result.append(op)
    return tuple(result)


def _without_runs(ops: Ops) -> Iterator[Ops]:
    size = len(ops) // 2
    while size:
        for start in range(0, len(ops), size):
            yield ops[:start] + ops[start + size :]
        size //= 2


def _without_requests(ops: Ops) -> Iterator[Ops]:
    def about(op: Op, name: str) -> bool:
        return isinstance(op, _Named) and op.id.rstrip("0123456789") == name

    names = list(dict.fromkeys(op.id for op in ops if isinstance(op, Add)))
    for name in reversed(names):
        yield tuple(op for op in ops if about(op, name) or not isinstance(op, _Named))
    for name in names:
        yield tuple(op for op in ops if not about(op, name))


def _with_other_ops(ops: Ops) -> Iterator[Ops]:
    """Steps for a finish, or moved on, so that they merge; and one burst for two adds."""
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
    while gap:
        if value - gap > 2:
            yield value - gap
        gap //= 2


def _plainer_ops(op: Op) -> Iterator[Op]:
    for field in fields(op):
        value = getattr(op, field.name)
        if field.name not in ("id", "prompt", "max_tokens") and value != field.default:
            yield replace(op, **{field.name: field.default})  # type: ignore[arg-type]
    for field in fields(op):
        value = getattr(op, field.name)
        for small in _smaller(value) if type(value) is int else ():
            plainer = replace(op, **{field.name: small})  # type: ignore[arg-type]
            if (
                isinstance(plainer, Add)
                and plainer.prefix
                and plainer.prefix.tokens > plainer.prompt
            ):
                plainer = replace(plainer, prefix=Prefix(plainer.prefix.of, plainer.prompt))
            yield plainer


def _with_plainer_fields(ops: Ops) -> Iterator[Ops]:
    for index, op in enumerate(ops):
        for plainer in _plainer_ops(op):
            yield (*ops[:index], plainer, *ops[index + 1 :])


def _renamed(ops: Ops) -> Iterator[Ops]:
    ids, names = fresh_ids(), dict[str, str]()

    def rename(old: str) -> str:
        stem = old.rstrip("0123456789")
        if stem not in names:
            names[stem] = next(ids)
        return names[stem] + old[len(stem) :]

    result = []
    for op in ops:
        if isinstance(op, _Named):
            op = replace(op, id=rename(op.id))
        if isinstance(op, Add) and op.prefix:
            op = replace(op, prefix=Prefix(rename(op.prefix.of), op.prefix.tokens))
        result.append(op)
    yield tuple(result)


PASSES: tuple[Callable[[Ops], Iterator[Ops]], ...] = (
    _without_requests,
    _without_runs,
    _with_other_ops,
    _with_plainer_fields,
    _renamed,
)
