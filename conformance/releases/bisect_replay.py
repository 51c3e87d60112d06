"""For `bisect`: replay a trace on one release in a subprocess, and read its result."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from conformance.check.violations import Signature


class Trial(NamedTuple):
    vllm: str
    problem: str | None = None  # why the trace did not run
    backend: str | None = None
    model: str | None = None
    seen: tuple[Signature, ...] = ()
    roots: tuple[Signature, ...] = ()  # findings that are not the result of another
    altered: tuple[str, ...] = ()
    unchecked: tuple[tuple[str, str], ...] = ()  # an invariant, and why

    @property
    def cut_short_by(self) -> Signature | None:
        return next((each for each in self.seen if each.ends_the_run), None)


def replay_on(version: str, trace: Path, flags: Sequence[str]) -> Trial:
    command = [sys.executable, "-P", "-m", "conformance", "replay", str(trace.absolute())]
    with subprocess.Popen(
        [*command, "--vllm", version, *flags, "--json"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            printed, said = process.communicate()
        except BaseException:
            # On SIGTERM, a replay ends its engine and removes its files.
            process.terminate()
            process.communicate()
            raise
    if process.returncode not in (0, 1) or not printed:
        reason = said.partition("error: ")[2] or said or f"exit status {process.returncode}"
        return Trial(version, reason.removeprefix(f"{trace.absolute()}: ").strip())
    (done,) = json.loads(printed)["replays"]
    follows = {
        Signature(*(finding[key] for key in Signature._fields)): finding["follows"]
        for finding in done["findings"]
    }
    return Trial(
        version,
        backend=done["backend"],
        model=done["model"],
        seen=tuple(follows),
        roots=tuple(signature for signature, cause in follows.items() if not cause),
        altered=tuple(done["altered"].values()),
        unchecked=tuple(done["skipped"].items()),
    )
