"""`vllm-conformance affects`."""

import json
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial

from conformance.cli import FOUND, NO_ENGINE
from conformance.cli.flags import EngineFlags
from conformance.cli.output import say, show
from conformance.deployment.affects import Answer, answer_for, open_bugs, unknown, worst_first
from conformance.deployment.resolve import Deployment, resolve
from conformance.errors import EngineError
from conformance.printable import printable
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.releases.catalog import Release
from conformance.report import json_result, wording

_Engines = Callable[[str], SupervisedEngine]  # by backend
_HEADINGS = {"yes": "It can meet", "unknown": "It may meet", "no": "It cannot meet"}


def run(options: Namespace) -> int:
    flags = EngineFlags(options)
    assert flags.config
    release = flags.release_for_config()
    with _engines(flags, release) as engine_for:
        sim = engine_for("sim")
        version = flags.assumed or sim.build.version
        try:
            deployment = resolve(sim, flags.config)
        except EngineError as error:
            say(f"error: {error}")
            reason = f"its engine could not be started: {str(error).splitlines()[0]}"
            found = [unknown(version, bug, reason) for bug in open_bugs(version)]
            _show(version, None, found, options.json)
            return NO_ENGINE
        found = _answers(deployment, version, engine_for, partial(_engines, flags, release))
    _show(version, deployment, found, options.json)
    return FOUND if any(answer.affected == "yes" for answer in found) else 0


def _answers(
    deployment: Deployment,
    version: str,
    engine_for: _Engines,
    more_engines: Callable[[], AbstractContextManager[_Engines]],
) -> list[Answer]:
    bugs = iter(open_bugs(version))

    def with_own_engines() -> list[Answer]:
        with more_engines() as own:
            return [answer_for(deployment, version, own, bug) for bug in bugs]

    with ThreadPoolExecutor(1) as helper:
        # Each takes the next bug that is left. An answer does not depend on which.
        others = helper.submit(with_own_engines)
        try:
            found = [answer_for(deployment, version, engine_for, bug) for bug in bugs]
        finally:
            deque(bugs, maxlen=0)  # so that the helper stops too
        return found + others.result()


def _show(version: str, deployment: Deployment | None, found: list[Answer], as_json: bool) -> None:
    model, notes = (deployment.model, deployment.notes) if deployment else (None, ())
    found = sorted(found, key=worst_first)
    if as_json:
        about = {"format": json_result.FORMAT, "vllm": version, "model": model, "notes": notes}
        show(json.dumps(about | {"bugs": list(map(_as_json, found))}, indent=1))
        return
    lines = [f"vLLM {version}, {model or 'with no engine'}", *(f"note: {note}" for note in notes)]
    for affected, heading in _HEADINGS.items():
        if some := [answer for answer in found if answer.affected == affected]:
            lines += ["", f"{heading} {wording.counted(len(some), 'open bug')}:"]
            for answer in some:
                lines += _lines(answer) if deployment else [f"  {answer.name}"]
    show(printable("\n".join(lines)))


@contextmanager
def _engines(flags: EngineFlags, release: Release | None) -> Iterator[_Engines]:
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
    lines.append(f"Fixed in: {answer.fixed_in or 'no release yet'}")
    lines += [f"Report: {answer.source}"] if answer.source else []
    return [f"  {answer.name}", *(f"    {line}" for line in lines)]
