"""The flags that `fuzz` and `diff` share, as a task for each shard."""

import secrets
from argparse import Namespace
from math import inf

from conformance.campaign.messages import ShardTask
from conformance.campaign.specs import given_specs, local_specs
from conformance.cli.flags import EngineFlags, parsed, say_backend_taken
from conformance.cli.output import say
from conformance.drive.observable import refuse_unobservable
from conformance.drive.served import BLOCK
from conformance.drive.setup import Devices
from conformance.drive.topology import devices_for
from conformance.errors import BadInput
from conformance.process.supervisor.supervised import Target, device_report, patch_from_environment
from conformance.releases import choice
from conformance.releases.catalog import VERSIONS, Release
from conformance.report.wording import counted
from conformance.trace import values
from conformance.trace.fixtures import fixture_paths
from conformance.trace.model import ALL_PRESETS, FRONTS
from conformance.trace.settings import parse_assignments
from conformance.triage.known import read_known

_SECONDS = 60.0


class SearchFlags:
    def __init__(self, options: Namespace, shrink_seconds: float) -> None:
        # Only these commands take several models.
        models = parsed("--model", options.model, values.models) or ()
        flags = EngineFlags(Namespace(**{**vars(options), "model": None}))
        transitions = parsed("--transitions", options.transitions, lambda n: values.whole(n, 1))
        asked_seconds = parsed("--time", options.time, values.seconds)
        seconds = asked_seconds or (inf if transitions else _SECONDS)
        shrink_seconds = (
            parsed("--shrink-time", options.shrink_time, values.seconds) or shrink_seconds
        )
        with values.at("--engine"):
            pinned = parse_assignments(options.engine, flags.extra_settings)
        with values.at("--seed"):
            seed = secrets.randbits(32) if options.seed is None else values.whole(options.seed, 0)
        with values.at("--tx"):
            given = given_specs(options.tx)
        workers = parsed(
            "--workers", options.workers, lambda n: values.whole(n, 0 if given else 1, 4096)
        )
        front = parsed("--front", options.front, lambda name: values.choice(name, "front", FRONTS))
        known = read_known(options.known) if options.known else ()
        refuse_unobservable(pinned)
        if deployment := flags.deployment():
            models = models or (deployment.preset,)
            pinned = {"block_size": BLOCK} | deployment.features | pinned
        flags.backend = flags.backend_to_run(models or [None], pinned)
        release = choice.choose_for_all(flags.vllm, models)
        flags.refuse_unfit(release)

        self.task = ShardTask(
            seconds,
            seed,
            flags.vllm,
            flags.backend,
            models,
            flags.assumed,
            flags.hang_seconds,
            patch_from_environment(),
            flags.plugins,
            pinned,
            front,
            shrink_seconds,
            not options.no_known,
            known,
            transitions=transitions or inf,
            renames=flags.renames,
            baseline=flags.baseline,
            fixtures=tuple(fixture_paths()) if flags.baseline else (),
            deployed_sizes=deployment.sizes if deployment else None,
        )
        self.flags, self.has_budget = flags, bool(asked_seconds or transitions)
        self.is_repeatable = options.seed is not None
        self._release, self._workers, self._given = release, workers, given

    def specs(self, most: int | None = None) -> list[tuple[str, str]]:
        """Each shard's spec for execnet, and its backend. This may install a release."""
        flags, task, release, workers = self.flags, self.task, self._release, self._workers
        if release and not flags.vllm and release.version != VERSIONS[-1]:
            wanted = "every preset" if ALL_PRESETS in task.models else ", ".join(task.models)
            say(
                f"Taking vLLM {release.version}, the newest with {wanted}. "
                f"The newest of all is --vllm {VERSIONS[-1]}"
            )
        local: list[str] = []
        backend = asked = flags.backend_for(release)
        if workers or not self._given:
            choice.python_for(flags.baseline, say)
            devices = devices_for(task.pinned)
            local, backend = _on_this_machine(
                release, backend, workers, devices, self.is_repeatable
            )
        specs = [(spec, backend) for spec in local] + [(spec, asked) for spec in self._given]
        if most:
            return specs[:most]
        budgets = [f"{task.seconds:g} s"] * (task.seconds < inf)
        budgets += [counted(int(task.transitions), "transition")] if task.transitions < inf else []
        shards = counted(len(specs), "shard")
        say(f"Searching for {' or '.join(budgets)} with seed {task.seed}, on {shards}")
        return specs


def _on_this_machine(
    release: Release | None,
    backend: str,
    workers: int | None,
    devices_each: int,
    is_repeatable: bool,
) -> tuple[list[str], str]:
    python = choice.python_for(release, say)
    found = device_report(Target(backend, python)) if backend in ("auto", "gpu") else Devices(0)
    devices = found.number
    if backend == "auto":
        backend = "gpu" if devices else "cpu"
        say_backend_taken(found)
    elif backend == "gpu" and not devices:
        # One shard is enough to report that there is no GPU.
        workers = 1
    try:
        return local_specs(workers, devices, devices_each, is_repeatable), backend
    except BadInput as error:
        raise BadInput(f"--workers: {error}") from None
