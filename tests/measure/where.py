"""Each of 20 one-line faults is planted in a copy of the release's source, among ten harmless hunks
in other functions that nearly every request runs. The faults are drawn by the seed from those of
`tests/faults/` that show on `sim`. `replay --baseline` then runs the fault's stored trace, which a
search has found and shrunk. The last column is for the same fault with no baseline, which leaves
only the stack and the last touches to go by.
"""

import ast
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from conformance.patching.hunks import functions_in
from conformance.run.replay import replay
from conformance.trace.read import read_trace
from conformance.triage.where import locate
from tests import trees
from tests.faults import stored
from tests.faults.catalog import NAMED_FAULTS, patch_for
from tests.harness import NEWEST, command_json, engine_on
from tests.measure import parts, tables

_FAULTS, _HARMLESS = 20, 10
_BUSY = {
    "v1/core/sched/scheduler.py": """schedule update_from_output add_request _free_request
        _update_after_schedule _make_cached_request_data _update_request_with_output""",
    "v1/core/kv_cache_manager.py": "allocate_slots get_computed_blocks free",
    "v1/core/block_pool.py": "get_new_blocks free_blocks",
    "v1/core/single_type_kv_cache_manager.py": "get_num_blocks_to_allocate allocate_new_blocks",
    "v1/core/sched/utils.py": "check_stop",
    "v1/engine/output_processor.py": "process_outputs make_request_output add_request",
    "v1/engine/core.py": "add_request",
}


def _place_of(edit):
    module, _, function = edit.function.partition(":")
    return f"{module.replace('.', '/')}.py", function


def one_line_faults():
    return [
        name
        for name, fault in NAMED_FAULTS.items()
        if name in stored.faults_of(NEWEST) and "\n" not in fault.edit.old + fault.edit.new
        if (trees.package_of(NEWEST) / _place_of(fault.edit)[0]).is_file()
        if stored.backend_for(name, read_trace(stored.path_of(name, NEWEST))) == "sim"
    ]


def add_harmless_hunks(tree, random, spared):
    """Each wraps a condition of one line in `bool`, in a function of its own."""
    choices = []
    for file, names in _BUSY.items():
        path = tree / "vllm" / file
        nodes = ast.walk(ast.parse(path.read_text()))
        tests = [n.test for n in nodes if isinstance(n, ast.If) and n.lineno == n.test.end_lineno]
        for function, span in functions_in(path).items():
            inside = [each for each in tests if span.start < each.lineno <= span.stop]
            if inside and function.split(".")[-1] in names.split() and (file, function) != spared:
                choices.append((path, random.choice(inside)))
    for path, test in random.sample(choices, _HARMLESS):
        lines = path.read_bytes().splitlines(keepends=True)
        line, start, end = lines[test.lineno - 1], test.col_offset, test.end_col_offset
        lines[test.lineno - 1] = b"%sbool(%s)%s" % (line[:start], line[start:end], line[end:])
        path.write_bytes(b"".join(lines))


def rank_among(where, package, name):
    """Of the first place that is in the faulty function, from 1."""
    file, function = _place_of(NAMED_FAULTS[name].edit)
    span = functions_in(package / file)[function]
    inside = {f"vllm/{file}:{line + 1}" for line in range(span.start, span.stop)}
    return next((rank for rank, place in enumerate(where, 1) if place in inside), None)


def rank_with_no_baseline(engine, name):
    engine.patch(patch_for(name))
    finding = replay(engine, read_trace(stored.path_of(name, NEWEST))).result.findings[0]
    locate(engine, finding)
    return rank_among(finding.where, trees.package_of(NEWEST), name)


def _with_baseline(seed, names):
    ranks = {}
    with TemporaryDirectory() as folder:
        tree = trees.copy_of(NEWEST, Path(folder))
        for name in names:
            edit = NAMED_FAULTS[name].edit
            paths = [tree / "vllm" / file for file in (*_BUSY, _place_of(edit)[0])]
            stock = {path: path.read_bytes() for path in paths}
            with trees.changed(tree, edit):
                add_harmless_hunks(tree, Random(f"{seed} {name}"), _place_of(edit))
                flags = f"--vllm={tree}", f"--baseline={NEWEST}", "--backend=sim"
                first = command_json("replay", stored.path_of(name, NEWEST), *flags)[1]["findings"][
                    0
                ]
                ranks[name] = rank_among(first["where"], tree / "vllm", name)
            for path, text in stock.items():
                path.write_bytes(text)
    return ranks


def _part(seed, half):
    names = Random(seed).sample(one_line_faults(), _FAULTS)[half::2]
    ranks = _with_baseline(seed, names)
    with engine_on(NEWEST, "sim") as engine:
        return [[name, ranks[name], rank_with_no_baseline(engine, name)] for name in names]


def main():
    seed, folder = parts.seed_and_folder("where")
    halves = parts.on_all_cores(folder, _part, [(seed, 0), (seed, 1)]).values()
    rows = sorted(row for half in halves for row in half)
    _, with_baseline, without = zip(*rows, strict=True)
    tables.write(
        "where",
        "Where to look",
        __doc__,
        f"With seed {seed}, the first entry of `where` is in the faulty function for "
        f"{with_baseline.count(1)} of {len(rows)} faults. With no baseline it is for "
        f"{without.count(1)}, and some entry is for {sum(map(bool, without))}.",
        tables.table(
            ["fault", "its function's place in `where`", "with no baseline"],
            [[name, *(rank or "none" for rank in ranks)] for name, *ranks in rows],
        ),
    )


if __name__ == "__main__":
    main()
