"""An engine in a child process, so that its hang or crash is an observation like any other."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from conformance.drive.observable import refuse_unfit
from conformance.drive.recipe import Recipe
from conformance.drive.served import Served, ServeLine
from conformance.drive.settings import explained
from conformance.drive.setup import Build, Devices, Setup
from conformance.drive.surface import Document, Surface
from conformance.drive.topology import needs_own_process
from conformance.errors import EngineError, EngineLost, LeftUnfit, ResetRaised, SettingsRefused
from conformance.extensions import ADDED
from conformance.observation.profile import Profile
from conformance.patching.edits import Edit
from conformance.probes.names import RENAMES_VARIABLE, VERSION_VARIABLE
from conformance.probes.names.survey import Rename
from conformance.process.supervisor.child import Child, ChildLost
from conformance.process.supervisor.effort import Effort
from conformance.process.supervisor.remote_call import BRIEF_CALL_HANGS, Visit
from conformance.process.wire import TREE_VARIABLE
from conformance.trace.model import PRESETS
from conformance.watch import PATCH_VARIABLE as PATCH_VARIABLE

# A GPU compiles kernels on first use, and may have a large model to download and load.
_HANG_SECONDS = {"gpu": 300.0, "cpu": 30.0, "sim": 10.0}
_START_SECONDS, _TINY_START_SECONDS = 3600.0, 120.0
# vLLM keeps a little of every engine that a process has started.
_ENGINES_PER_SERVER = 100
# A command that has started so many engines is a search, and will need many servers.
_STARTS_OF_A_SEARCH = 20


@dataclass(frozen=True)
class Target:
    """Which vLLM to run, and on what."""

    backend: str
    python: Path | None = None  # None for our own interpreter
    hang_seconds: float | None = None
    patch: str | None = None  # FILE or FILE::ARGUMENT, run in the child once vLLM is imported
    tree: Path | None = None  # it holds vllm/, which runs in place of the interpreter's
    tree_version: str | None = None
    renames: tuple[Rename, ...] = ()
    is_shown: bool = False  # its runs keep a transcript, to compare with another build's


def patch_from_environment() -> str | None:
    return os.environ.get(PATCH_VARIABLE) or None


def device_report(target: Target, pulse: Callable[[], None] = lambda: None) -> Devices:
    """The accelerators that this vLLM has, without loading it for a backend."""
    engine = SupervisedEngine(replace(target, backend="gpu"), pulse)
    try:
        return engine.devices()
    finally:
        engine.stop()


class SupervisedEngine:
    build: Build

    def __init__(
        self, target: Target, pulse: Callable[[], None] = lambda: None, log: Path | None = None
    ) -> None:
        """`pulse` is called before each call to the engine, and while an answer is awaited.

        `log` is where to keep the log of the current run, if it is to outlive this process.
        """
        self._log = log
        self.target = target
        self.startup_seconds = 0.0
        self.effort = Effort()
        self.found_devices = Devices(0)
        self.around_start: Callable[[Setup], AbstractContextManager[object]] = nullcontext
        self._pulse = pulse
        self._child: Child | None = None
        self._setup: Setup | None = None
        self._profile: Profile | None = None
        self._needs_start = True
        self._has_server = False
        self._server_starts = self._starts_since_preload = 0
        self._fix: tuple[Edit, ...] = ()
        self._was_fixed = self._was_on_detour = False
        self._copies_at_once = False
        self._sim: SupervisedEngine | None = None
        self._has_tried_sim = False
        self._companions: dict[Target, SupervisedEngine] = {}
        self._document: Document | None = None
        self._restarts: dict[str, None] = {}

    def __enter__(self) -> Self:
        try:
            self._backend = self.target.backend
            if self._backend == "auto":
                self.found_devices = self.devices()
                self._backend = "gpu" if self.found_devices.number else "cpu"
                self.stop()
            self._new_server()
        except BaseException:
            self.stop()
            raise
        self.hang_seconds = self.target.hang_seconds or _HANG_SECONDS[self._backend]
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self._sim:
            self._sim.stop()
        for companion in self._companions.values():
            companion.stop()

    @property
    def setup(self) -> Setup:
        assert self._setup, "no engine has been started"
        return self._setup

    @property
    def profile(self) -> Profile:
        assert self._profile, "no engine has been started"
        return self._profile

    @property
    def needs_start(self) -> bool:
        """Whether the engine has failed, or been changed, since it started."""
        return self._needs_start

    def start(self, setup: Setup) -> None:
        """Make this the engine that runs, unless it already is."""
        if setup == self._setup and not self._needs_start:
            return
        # With no server, the build is as it was before the latest patch.
        if self._has_server and self.build.refusal:
            raise EngineError(self.build.refusal)
        refuse_unfit(setup, self.build)
        began, is_recovery = time.monotonic(), setup == self._setup and not self._was_on_detour
        self._was_on_detour = False
        is_alone = needs_own_process(setup, self.build)
        self._setup, self._needs_start = setup, True
        try:
            if not self._has_server or self._server_starts >= (
                1 if is_alone else _ENGINES_PER_SERVER
            ):
                self._new_server()
            is_used_device = self._backend == "gpu" and self._server_starts > 0
            try:
                self._start_in_server(is_alone)
            except EngineError as error:
                if isinstance(error, SettingsRefused) or not is_used_device:
                    raise
                # Only the end of a process surely clears a device's errors.
                self._new_server()
                self._start_in_server(is_alone)
        except SettingsRefused as refusal:
            raise SettingsRefused(explained(setup, str(refusal)), refusal.reason) from None
        except EngineError:
            # It may have left anything half made.
            self.discard()
            raise
        finally:
            self.startup_seconds += 0 if is_recovery else time.monotonic() - began
        self._needs_start = False

    def _start_in_server(self, is_alone: bool) -> None:
        if self.build.refusal:
            raise EngineError(self.build.refusal)
        self._starts_since_preload += 1
        self.effort.count_start(self.setup, self.build)
        self._server_starts += _ENGINES_PER_SERVER if is_alone else 1
        options = ADDED.worker_probe, self._copies_at_once, self.target.is_shown
        with self.around_start(self.setup):
            self._profile = self._call("start", self.setup, *options)

    def rehearsal(self) -> "SupervisedEngine | None":
        """Beside a device, the same vLLM on `sim`, if it loads there. It spares the device."""
        if self._backend == "gpu" and self.build.has_core_process and not self._has_tried_sim:
            self._has_tried_sim = True
            with suppress(EngineError):
                sim = SupervisedEngine(replace(self.target, backend="sim"), self._pulse)
                sim.effort = self.effort
                self._sim = sim.__enter__()
        return self._sim

    def companion(self, target: Target) -> "SupervisedEngine":
        """Another build, which is loaded once and ends with this one."""
        if target not in self._companions:
            other = SupervisedEngine(target, self._pulse)
            other.effort = self.effort
            self._companions[target] = other.__enter__()
        return self._companions[target]

    def patch(self, spelled: str) -> None:
        """Run another patch in this engine server, and in any that takes its place."""
        self.target, self._needs_start = replace(self.target, patch=spelled), True
        self._restarts.clear()
        if self._has_server:
            self._take_build("patch", spelled)
        if self._sim:
            self._sim.patch(spelled)

    def fix(self, edits: tuple[Edit, ...]) -> str | None:
        """From the next start on, in place of the fix before. Gives the reason if it cannot be.

        Call it only inside `throwaway`.
        """
        if edits == self._fix:
            return None
        if not self._has_server:
            self._fix = ()
            self._new_server()
        self._was_fixed = self._needs_start = True
        reason: str | None = self._call("fix", edits)
        self._fix = () if reason else edits
        return reason

    @contextmanager
    def throwaway(self) -> Iterator[None]:
        """No process in which vLLM was fixed outlasts this block."""
        try:
            yield
        finally:
            if self._was_fixed and not isinstance(sys.exception(), KeyboardInterrupt):
                self.discard()
            self._fix, self._was_fixed = (), False

    @contextmanager
    def copying_at_once(self) -> Iterator[None]:
        """With no device, offloading's copies otherwise take some steps."""
        self._copies_at_once = self._needs_start = True
        try:
            yield
        finally:
            self._copies_at_once, self._needs_start = False, True

    @contextmanager
    def detour(self) -> Iterator[None]:
        """Whatever is started inside, this engine is the current one again after it."""
        setup, profile = self._setup, self._profile
        try:
            yield
        finally:
            self._setup, self._profile, self._needs_start = setup, profile, True
            self._was_on_detour = True

    def expire(self) -> None:
        """The next `start` makes a new engine, whatever its settings."""
        self._needs_start = True

    def discard(self) -> None:
        """End the engine's processes. The next `start` makes new ones."""
        if self._child:
            self._child.end_server()
        self._has_server, self._needs_start = False, True

    def serve_settings(self, line: ServeLine) -> Served:
        """What vLLM's parser makes of the words after `vllm serve`."""
        if not self._has_server:
            self._new_server()
        served: Served = self._call("serve_settings", line)
        return served

    def surface(self) -> Surface | None:
        surface: Surface | None = self._call("surface")
        return surface

    def document(self) -> Document:
        """Reading them builds another app, so the server in which that is done is used up."""
        if self._document is None:
            self._new_server()
            self._document = self._call("document")
            self.discard()
        return self._document

    def recipe(self, setup: Setup) -> Recipe | None:
        self.start(setup)
        recipe: Recipe | None = self._call("recipe")
        return recipe

    def run_script(self, path: str, output: str, model: str | None) -> int:
        """Its exit status. It gets an engine server in which no engine has run, and uses it up."""
        if not self._has_server or self._server_starts:
            self._new_server()
        status: int = self._call("run_script", path, output, model)
        self.discard()
        return status

    @property
    def notes(self) -> list[str]:
        patch = self.target.patch
        notes = [f"vLLM is the source in {self.target.tree}"] if self.target.tree else []
        notes += [f"vLLM was changed in memory by {patch}"] if patch else []
        return [*notes, *self.build.notes, *self._restarts]

    def reset(self) -> None:
        """Rebuild the scheduler and the caches, and keep the model."""
        self.start(self.setup)
        try:
            self._call("reset")
        except LeftUnfit as unfit:
            # An example that stopped at an error may have left state, or a failed step in flight.
            if isinstance(unfit, ResetRaised):
                self._restarts[f"{unfit}, so it was started anew"] = None
            self._needs_start = True
            self.start(self.setup)
            self._call("reset")
        assert self._child
        self._child.log.begin_anew(self.setup)

    def visit(
        self,
        take: Callable[[Any], None],
        answer: Callable[[Any], object],
        function: Callable[..., Any],
        *arguments: object,
    ) -> Any:
        """Run `function(server, *arguments)` beside the engine.

        `take` is given each entry that it logs, and `answer` each question that it asks. Raises
        `EngineLost` if the process hangs or ends, once `take` has had all that was logged.
        """
        assert self._child
        price = self.effort.of_transition(self.setup, self.build, self.profile)

        def counted(entry: object) -> None:
            self.effort.seconds += price
            take(entry)

        visit = Visit(self._child.log, counted, answer, self.hang_seconds)
        try:
            outcome, is_spoilt = self._child.call(
                "visit", function, *arguments, patience=self.hang_seconds, listener=visit
            )
        except ChildLost as lost:
            self.discard()
            visit.catch_up()
            self.effort.seconds += self.hang_seconds * (lost.failure.how == "hang")
            raise EngineLost(visit.during, lost.failure) from None
        except Exception:
            # It may still be at work, or waiting for an answer.
            self.discard()
            raise
        self._needs_start |= is_spoilt
        visit.catch_up()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def visit_ahead(self, function: Callable[..., Any], *arguments: object) -> None:
        """Have it run meanwhile. The next `visit` hears what it logs or raises. It may not ask."""
        assert self._child
        self._child.send_ahead(function, *arguments)

    def devices(self) -> Devices:
        with self._outside_a_transition("start-up"):
            self._spawn().new_server()
        found: Devices = self._call("devices")
        return found

    def stop(self) -> None:
        """End the child. The next `start` makes a new one."""
        if self._child:
            self._child.stop()
        self._child, self._has_server, self._needs_start = None, False, True

    def _spawn(self) -> Child:
        self.stop()
        python = self.target.python
        interpreter = python or Path(sys.executable)
        variables = {
            TREE_VARIABLE: str(self.target.tree or ""),
            VERSION_VARIABLE: self.target.tree_version or "",
            RENAMES_VARIABLE: json.dumps(self.target.renames),
        }
        self._child = Child(interpreter, python is not None, variables, self._pulse, self._log)
        return self._child

    def _new_server(self) -> None:
        self.effort.count_process(self._backend)
        with self._outside_a_transition("start-up"):
            child = self._child
            if child is None or not child.is_alive:
                child = self._spawn()
                # A process that has touched a GPU's driver cannot be forked.
                if self._backend != "gpu":
                    child.preload(self._backend)
            elif self._backend != "gpu" and self._starts_since_preload >= _STARTS_OF_A_SEARCH:
                self._starts_since_preload = 0
                child.preload_more()
            child.new_server()
        self._take_build("load", self._backend)
        if self.target.patch:
            self._take_build("patch", self.target.patch)
        if self._fix:
            self._call("fix", self._fix)
        self._has_server, self._server_starts = True, 0

    def _take_build(self, method: str, argument: str) -> None:
        build: Build = self._call(method, argument)
        self.build = build._replace(version=self.target.tree_version or build.version)

    def _call(self, method: str, *arguments: object) -> Any:
        assert self._child
        self._child.trim_output()
        is_brief = method == "reset"
        with self._outside_a_transition(method if is_brief else "start-up"):
            patience = BRIEF_CALL_HANGS * self.hang_seconds if is_brief else _START_SECONDS
            if method == "start" and self._backend != "gpu" and self.setup.model in PRESETS:
                patience = _TINY_START_SECONDS
            return self._child.call(method, *arguments, patience=patience)

    @contextmanager
    def _outside_a_transition(self, during: str) -> Iterator[None]:
        try:
            yield
        except ChildLost as lost:
            self.discard()
            raise EngineLost(during, lost.failure) from None
