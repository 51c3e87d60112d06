"""Unpack the harness that follows a script's code, and replay the script's trace with it."""

import os
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

from conformance.export.parts import hooks
from conformance.export.parts.given import FINDING, SETTINGS


def unpack(folder: Path) -> None:
    files: dict[Path, list[str]] = {}
    for line in Path(__file__).read_text("utf-8").split("\n"):
        if line.startswith("#> "):
            lines = files[folder / line[3:]] = []
        elif line.startswith("#|"):
            lines.append(line[2:])
    for path, lines in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines), "utf-8")


def replay() -> int:
    ops, model, supervised, replaying = (
        import_module(f"harness.{name}")
        for name in ("trace.ops", "trace.model", "process.supervisor.supervised", "run.replay")
    )
    trace = model.Trace(hooks.operations(ops), SETTINGS, FINDING["model"], FINDING["front"])
    # `vllm-conformance exec` sets these two.
    backend = os.environ.get("VLLM_CONFORMANCE_BACKEND", FINDING["backend"])
    tree = os.environ.get("VLLM_CONFORMANCE_TREE")
    target = supervised.Target(backend, tree=Path(tree) if tree else None)
    with supervised.SupervisedEngine(target) as engine:
        done = replaying.replay(engine, trace)
    found = {finding.signature: finding.violation for finding in done.result.findings}
    if violation := found.get((FINDING["invariant"], FINDING["kind"], FINDING["cause"])):
        print(f"{violation.detail}\nFAIL: {violation.message.splitlines()[0]}".strip())
        return 1
    for signature, violation in found.items():
        print(f"Another finding, of {signature.invariant}: {violation.message}")
    doubts = [each.cause for each in found if each.invariant in ("no-crash", FINDING["invariant"])]
    doubts += [*done.altered.values(), done.result.skipped.get(FINDING["invariant"])]
    if doubt := next(filter(None, doubts), None):
        raise RuntimeError(doubt)
    print("PASS: the bug did not show")
    return 0


def main() -> int:
    try:
        with tempfile.TemporaryDirectory() as folder:
            unpack(Path(folder))
            sys.path.insert(0, folder)
            return replay()
    except Exception as error:  # noqa: BLE001
        traceback.print_exc()
        print(f"CANNOT TELL: this script stopped on {error!r}")
        return 3


if __name__ == "__main__":
    sys.exit(main())
