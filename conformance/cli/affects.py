"""`vllm-conformance affects`."""

import json
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

from conformance.cli import FOUND
from conformance.cli.flags import EngineFlags
from conformance.cli.output import show
from conformance.deployment.affects import Answer, answer_for, open_bugs, worst_first
from conformance.deployment.resolve import resolve
from conformance.printable import printable
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.releases.catalog import Release
from conformance.report import json_result, wording

_HEADINGS = {"yes": "It can meet", "unknown": "It may meet", "no": "It cannot meet"}


def run(options: Namespace) -> int:
    flags = EngineFlags(options)
    assert flags.config
    release = flags.release_for_config()
    with _engines(flags, release) as engine_for, ThreadPoolExecutor(1) as helper:
        sim = engine_for("sim")
        deployment, version = resolve(sim, flags.config), flags.assumed or sim.build.version
        bugs = iter(open_bugs(version))

        def with_own_engines() -> list[Answer]:
            with _engines(flags, release) as own:
                return [answer_for(deployment, version, own, bug) for bug in bugs]

        # Each takes the next bug that is left. An answer does not depend on which.
        others = helper.submit(with_own_engines)
        try:
            found = [answer_for(deployment, version, engine_for, bug) for bug in bugs]
        finally:
            deque(bugs, maxlen=0)  # so that the helper stops too
        found = sorted(found + others.result(), key=worst_first)
    if options.json:
        about = {"format": json_result.FORMAT, "vllm": version, "model": deployment.model}
        rest = {"notes": deployment.notes, "bugs": list(map(_as_json, found))}
        show(json.dumps(about | rest, indent=1))
    else:
        lines = [f"vLLM {version}, {deployment.model}"]
        lines += [f"note: {note}" for note in deployment.notes]
        for affected, heading in _HEADINGS.items():
            if some := [answer for answer in found if answer.affected == affected]:
                lines += ["", f"{heading} {wording.counted(len(some), 'open bug')}:"]
                lines += [line for answer in some for line in _lines(answer)]
        show(printable("\n".join(lines)))
    return FOUND if any(answer.affected == "yes" for answer in found) else 0


@contextmanager
def _engines(
    flags: EngineFlags, release: Release | None
) -> Iterator[Callable[[str], SupervisedEngine]]:
    """One for each backend, loaded when it is first asked for."""
    with ExitStack() as stack:
        yield cache(lambda backend: stack.enter_context(flags.engine(release, backend)))


def _as_json(answer: Answer) -> dict[str, object]:
    impact = answer.impact
    return answer._asdict() | {
        "impact": impact and {**impact._asdict(), "realistic": impact.is_realistic}
    }


def _lines(answer: Answer) -> list[str]:
    if answer.affected == "no":
        return [f"  {answer.name}: {answer.reason}"]
    lines = [answer.title, f"Why: {answer.reason}"]
    if impact := answer.impact:
        corner = "" if impact.is_realistic else ", in a corner case"
        lines.append(f"Harm: {impact.harm}{corner}. Caused by: {impact.caller or 'not known'}")
    lines.append(f"To avoid it: {', or '.join(answer.avoid) or 'no setting is known to'}")
    lines += [f"Report: {answer.source}"] if answer.source else []
    return [f"  {answer.name}", *(f"    {line}" for line in lines)]
