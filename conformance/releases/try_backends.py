"""For `doctor`: try every backend on this machine, in parallel, without installing anything."""

import platform
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from conformance.drive.surface import Surface
from conformance.errors import EngineError
from conformance.process.supervisor.supervised import SupervisedEngine, Target, device_report
from conformance.releases import choice, environments
from conformance.releases.catalog import Release
from conformance.run.replay import CANNOT_RUN, replay
from conformance.trace.model import BACKENDS, Trace
from conformance.trace.ops import Add

_SECONDS = 50.0
_ONE_REQUEST = Trace((Add("a", prompt=3, max_tokens=2),), {"max_model_len": 64, "max_num_seqs": 2})


class Answer(NamedTuple):
    can_run: bool | None  # None if it could not be tried
    reason: str


def try_backends(release: Release | None) -> tuple[dict[str, Answer], Surface | None]:
    """None stands for the installed vLLM."""
    if release and not environments.is_cached(release.version):
        return dict.fromkeys(BACKENDS, _before_installing(release)), None
    target = choice.target_for(release, Target(""), lambda _: None)
    surfaces: list[Surface | None] = []
    attempt = partial(_attempt, target, time.monotonic() + _SECONDS, surfaces)
    with ThreadPoolExecutor(len(BACKENDS)) as pool:
        answers = dict(zip(BACKENDS, pool.map(attempt, BACKENDS), strict=True))
    return answers, next(iter(surfaces), None)


def _before_installing(release: Release) -> Answer:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return Answer(False, "the cached environments need Linux on x86-64")
    folder = environments.cache_folder()
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free / 1e9
    needed = environments.disk_gb_for(release)
    room = f"it takes {needed:g} GB in {folder}, which has {free:.0f} GB free"
    reason = f"vLLM {release.version} is not installed yet; {room}"
    return Answer(None if free >= needed else False, reason)


def _attempt(
    target: Target, deadline: float, surfaces: list[Surface | None], backend: str
) -> Answer:
    def give_up_if_late() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    try:
        if backend == "gpu":
            # No engine starts: its first start on a GPU compiles kernels for too long.
            device = device_report(target, give_up_if_late)
            return Answer(not device.problem, device.problem or f"vLLM would use {device.what}")
        with SupervisedEngine(replace(target, backend=backend), give_up_if_late) as engine:
            surfaces.append(engine.surface())
            result = replay(engine, _ONE_REQUEST).result
        if errors := [f.violation.message for f in result.findings if f.fails(strict=False)]:
            raise EngineError(errors[0])
    except TimeoutError:
        return Answer(None, f"vLLM gave no answer in {_SECONDS:g} s; is the machine busy?")
    except CANNOT_RUN as error:
        return Answer(False, str(error))
    return Answer(True, f"vLLM {result.vllm} served a request with {result.model}")
