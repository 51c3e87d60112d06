"""Bugs from vLLM's tracker that take more than plain requests. Each is put back into 0.35.0 in
memory, by an edit in `tests/faults/reported.py` that follows the report's account, so it is a
likeness of the bug and not the release that had it. For 46240 it is the scripted connector that
is given the reported connector's fault. 46283 needs no edit, and the search is not told of its
fixture. Each search is that of
`fuzz --model all --backend sim --seed 1`, with a limit of 120 s, and two run at a time. A fault in
the model runner is searched for on `cpu`, with the model and settings shown. Times are search time
until a finding that no fixture explains. With one seed they are rough. A test has a trace
that shows each of those that the search does not find.

These reports were read before the requests that they need were added to the search, so this shows
what can be expressed and reached, and not how the search does on unseen bugs.
"""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from math import inf

from conformance.run.model_choice import choose_models
from conformance.trace.fixtures import shipped_fixtures
from tests.faults.catalog import patch_for
from tests.faults.reported import REPORTED
from tests.harness import engine_on, hunt, known_on
from tests.measure import tables
from tests.measure.catches import shows_unchanged

VERSION, SEED, SECONDS = "0.35.0", 1, 120
NOT_CAUGHT = {
    "53912": "The report shows corrupt output with MTP and prefix caching, and names no fault.",
    "39833": "It is in the older model runner, which 0.35.0 lacks.",
    "44100": "It is in LMCache's own package.",
}


def first_sighting(number, seed):
    bug = REPORTED[number]
    model, pinned = bug.on_cpu or ("all", {})
    quarry = {number: lambda found: found.signature.invariant in bug.invariants}
    known = known_on(VERSION)
    if bug.fixture:
        expect = shipped_fixtures()[bug.fixture].expect
        quarry = {number: lambda found: expect.matches(found.signature)}
        others = {s: names for s, names in known.candidates.items() if bug.fixture not in names}
        known = replace(known, candidates=others)
    with engine_on(VERSION, "cpu" if bug.on_cpu else "sim") as engine:
        engine.patch(patch_for(f"report {number}"))
        first, *more = choose_models(engine.build, [model], seed)
        plan = {"known": known, "more_models": tuple(more), "pinned": pinned, "seconds": SECONDS}
        found = hunt(engine, first, seed, inf, quarry, shrinks=False, **plan).get(number)
        if found and not bug.fixture:
            assert not shows_unchanged(engine, found), f"{found.signature} shows with no fault"
    return found and (found.first_seen_s, "{}: {}; {}".format(*found.signature))


def _link(number):
    return f"[{number}](https://github.com/vllm-project/vllm/issues/{number})"


def row_for(number):
    bug = REPORTED[number]
    found = tables.part(f"report {number}", first_sighting, number, SEED)
    model, pinned = bug.on_cpu or ("", {})
    where = ["`cpu`", model, *(f"`{k}={v}`" for k, v in pinned.items())] if model else ["`sim`"]
    return [
        _link(number),
        bug.what,
        ", ".join(where),
        f"{found[0]:.0f}" if found else "not found",
        found[1] if found else "",
    ]


def main():
    header = ["report", "what goes wrong", "searched on", "seconds", "first named as"]
    missed = [[_link(number), reason] for number, reason in NOT_CAUGHT.items()]
    with ProcessPoolExecutor(2) as pool:
        sections = [tables.table(header, list(pool.map(row_for, REPORTED))), "## Not caught"]
    sections.append(tables.table(["report", "why"], missed))
    tables.write("reported", "Reported bugs of V1, put back", __doc__, *sections)


if __name__ == "__main__":
    main()
