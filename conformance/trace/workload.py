"""A log of requests as operations. It is read twice, and its requests are not kept."""

from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

from conformance.errors import BadInput
from conformance.trace import log_formats, log_units, values
from conformance.trace.log_formats import Format, requests_in
from conformance.trace.log_units import MILLISECONDS_IN, STEP_MILLISECONDS, Shape
from conformance.trace.ops import HASHED_TOKENS, Abort, Add, Op, Step


class Log(NamedTuple):
    path: Path
    form: Format
    hash_tokens: int
    time_unit: str
    requests: int
    left_out: int  # for want of a prompt
    seconds: float  # from its first request to its last
    longest: int  # request with its answer, in tokens


def survey(path: Path, hash_tokens: int | None = None, time_unit: str | None = None) -> Log:
    """Check every record, and settle the units that are not given."""
    form = log_formats.format_of(path)
    shapes, longest, left_out = [], 0, 0
    for each in requests_in(path, form, hash_tokens):
        left_out += not each.prompt
        if each.prompt:
            shapes.append(Shape(each.place, each.timestamp, each.prompt, len(each.ids)))
            longest = max(longest, each.prompt + max(1, each.answer))
    with values.at(str(path)):
        if not shapes:
            raise BadInput("none of its requests has a prompt")
        if form.time_unit and time_unit:
            raise BadInput(f"--time-unit is for a timed trace, and this is {form.name}")
        size = log_formats.tokens_per_id(form, hash_tokens) or log_units.tokens_per_id(shapes)
        log_units.refuse_spare_ids(shapes, size)
        unit = time_unit or form.time_unit or log_units.time_unit(shapes, size)
    times = [shape.timestamp for shape in shapes]
    seconds = (max(times) - min(times)) * MILLISECONDS_IN[unit] / 1000
    return Log(path, form, size, unit, len(shapes), left_out, seconds, longest)


def operations(log: Log, abort_share: float, seed: int) -> Iterator[Op]:
    """Requests come in the file's order, with a step for each 30 ms between them."""
    random, now = Random(seed), None
    aborts: dict[int, list[Abort]] = {}  # by the step before which they come
    size = None if log.hash_tokens == HASHED_TOKENS else log.hash_tokens
    logged = requests_in(log.path, log.form, log.hash_tokens)
    for count, line in enumerate((each for each in logged if each.prompt), 1):
        due = round(line.timestamp * MILLISECONDS_IN[log.time_unit]) // STEP_MILLISECONDS
        now = due if now is None else now
        for step in (*sorted(step for step in aborts if step < due), due):
            if step > now:
                yield Step(step - now)
                now = step
            yield from aborts.pop(step, ())
        # A request that was given nothing still had its prompt computed.
        answer = max(1, line.answer)
        # IDs that differ only in their last digits would pass for one burst.
        add = Add(f"r{count}_", line.prompt, answer, hash_ids=line.ids, hash_tokens=size)
        yield add
        if random.random() < abort_share:
            aborts.setdefault(now + random.randint(1, add.max_tokens), []).append(Abort(add.id))
    for step in sorted(aborts):
        yield Step(step - (now or 0))
        yield from aborts[step]
        now = step
