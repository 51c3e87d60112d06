"""All on `sim`, two searches at a time. [Reported bugs](reported.md) has those from vLLM's tracker,
searched for with nothing pinned.
"""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import inf

from conformance.drive.observable import CONNECTOR_SETTINGS
from conformance.observation.profile import SCRIPTED_CONNECTOR
from conformance.run.model_choice import choose_models
from conformance.run.replay import replay
from conformance.search.search import Plan, Search
from conformance.trace.model import NIXL, NIXL_PUSH, PRESETS
from conformance.trace.write import dumps
from tests.faults.catalog import patch_for
from tests.faults.connectors import IN_A_CONNECTOR, IN_NIXL, IN_THE_SCHEDULER
from tests.harness import IN_PROCESS, engine_on, hunt, known_on
from tests.measure import catches, costs, tables, unreached
from tests.measure.search import NOTES

VERSION, REPLAYS = "0.35.0", 10
_OPTIONS = {"fails_to_the_end": True, "promises_frees": True}
# A connector, its other settings, and the transitions.
LONG_RUNS = (
    (SCRIPTED_CONNECTOR, {"kv_load_failure_policy": "fail"}, 50_000),
    (SCRIPTED_CONNECTOR, {"kv_load_failure_policy": "recompute"}, 50_000),
    (SCRIPTED_CONNECTOR, {"kv_role": "kv_consumer", "kv_load_failure_policy": "recompute"}, 50_000),
    (SCRIPTED_CONNECTOR, {"kv_connector_extra_config": _OPTIONS}, 50_000),
    (NIXL, {"kv_load_failure_policy": "recompute"}, 30_000),
    (NIXL_PUSH, {"kv_load_failure_policy": "fail"}, 30_000),
)
FAULTS = {
    **{name: ("the scheduler", SCRIPTED_CONNECTOR, f[0]) for name, f in IN_THE_SCHEDULER.items()},
    **{name: ("our connector", SCRIPTED_CONNECTOR, f[0]) for name, f in IN_A_CONNECTOR.items()},
    **{name: ("NIXL's connector", NIXL, f[0]) for name, f in IN_NIXL.items()},
}


def _pinned(connector, **settings):
    return {"kv_transfer_config": {"kv_connector": connector, **settings}}


def planted(name):
    _, connector, invariant = FAULTS[name]
    pinned = _pinned(connector, kv_load_failure_policy="recompute") | IN_PROCESS["pinned"]
    plan = {"front": "sync", "pinned": pinned, "known": known_on(VERSION), "shrinks": False}
    quarry = {name: lambda found: found.signature.invariant == invariant}
    with engine_on(VERSION, "sim") as engine:
        engine.patch(patch_for(name))
        if not (found := hunt(engine, "gemma3", 1, inf, quarry, seconds=120, **plan).get(name)):
            return ["not found", "", ""]
        replays = (replay(engine, found.trace).result.findings for _ in range(REPLAYS))
        failures = sum(found.signature in [each.signature for each in seen] for seen in replays)
        assert not catches.shows_unchanged(engine, found), f"{found.signature} shows with no fault"
    return [f"{found.first_seen_s:.1f}", invariant, f"{failures} of {REPLAYS}"]


def long_run(seed):
    connector, settings, transitions = LONG_RUNS[seed]
    with engine_on(VERSION, "sim") as engine:
        first, *more = choose_models(engine.build, ["all"], seed)
        pinned, known = _pinned(connector, **settings), known_on(VERSION)
        more = {"more_models": tuple(more), "transitions": transitions, "shrink_seconds": 15}
        result = Search(engine, Plan(first, inf, seed, pinned, known=known, **more)).run()
    new = [finding for finding in result.findings if not finding.known_as]
    for finding in new:
        print(finding.signature, finding.evidence, dumps(finding.trace), flush=True)
    return [
        f"`{connector}`",
        ", ".join(f"`{name} = {value}`" for name, value in settings.items()),
        f"{result.transitions:,}",
        len({finding.known_as for finding in result.findings} - {None}),
        ", ".join("{}: {}; {}".format(*finding.signature) for finding in new) or "none",
    ]


def covered(with_connectors, seconds):
    def search(engine):
        if not with_connectors:
            engine.start = partial(_start_without_connector, engine.start)
        plan = Plan(costs.MODEL, seconds, 1, more_models=PRESETS[1:], **IN_PROCESS)
        return catches.Untriaged(engine, plan, inf)

    return catches.coverage_of(search)[1]


def _start_without_connector(start, setup):
    settings = {n: value for n, value in setup.settings.items() if n not in CONNECTOR_SETTINGS}
    start(setup._replace(settings=settings))


def branch_tables(without, with_them):
    needing, missed = Counter(), {}
    for path, file in without.items():
        for function, condition, branch in unreached.branches(path, file):
            why = unreached.reason(function, condition, NOTES["regions"])
            if "/core/" in path and why in NOTES["of_connectors"]["regions"]:
                needing[why] += 1
                if branch in with_them[path]["missing_branches"]:
                    missed.setdefault(why, Counter())[function] += 1
    rows = []
    for why, count in needing.most_common():
        where = missed.get(why, Counter())
        taken, names = count - where.total(), (f"`{name}` {n}" for name, n in where.items())
        rows.append([why, count, taken, f"{taken / count:.0%}", ", ".join(names)])
    taken = sum(row[2] for row in rows)
    rows.append(["**all**", needing.total(), taken, f"{taken / needing.total():.0%}", ""])
    return tables.table(["what it needs", "branches", "taken", "share", "missed in"], rows)


def main():
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
        part = partial(pool.submit, tables.part)
        branches = [part(f"connectors {n}", covered, n, 240 if n else 100) for n in (False, True)]
        runs = [part(f"connectors run {n}", long_run, n) for n in range(len(LONG_RUNS))]
        faults = {name: part(f"connectors {name}", planted, name) for name in FAULTS}
    rows = [[name, FAULTS[name][0], *found.result()] for name, found in faults.items()]
    header = ["connector", "settings", "transitions", "known fixtures met", "other findings"]
    tables.write(
        "connectors",
        "KV connectors",
        __doc__,
        "## Planted faults",
        f"On vLLM {VERSION} with `gemma3`, in one process, with the connector pinned and seed 1.",
        tables.table(["fault", "in", "search, s", "named as", "replays that fail"], rows),
        "## Long searches",
        f"On vLLM {VERSION}, over all presets.",
        tables.table(header, [run.result() for run in runs]),
        "## Branches that need a connector",
        NOTES["of_connectors"]["text"].strip(),
        branch_tables(*(each.result() for each in branches)),
    )


if __name__ == "__main__":
    main()
