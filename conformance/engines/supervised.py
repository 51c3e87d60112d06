"""An engine in a child process, so that its hang or crash is an observation like any other."""

import os
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from conformance.engines import EngineError, Unsupported
from conformance.engines.child import Child, ChildLost
from conformance.engines.settings import refuse_unobservable
from conformance.observation import Build, Observation, Profile, Setup, Snapshot, Tokens
from conformance.trace.ops import Op

PATCH_VARIABLE = "VLLM_CONFORMANCE_PATCH"
# A GPU compiles kernels on first use, and may have a large model to download and load.
_HANG_SECONDS = {"gpu": 300.0, "cpu": 30.0, "sim": 10.0}
_START_SECONDS = 3600.0


@dataclass(frozen=True)
class Target:
    """Which vLLM to run, and on what."""

    backend: str
    python: Path | None = None  # None for our own interpreter
    hang_seconds: float | None = None
    patch: str | None = None  # FILE or FILE::ARGUMENT, run in the child once vLLM is imported


def patch_from_environment() -> str | None:
    return os.environ.get(PATCH_VARIABLE) or None


class SupervisedEngine:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.startup_seconds = 0.0
        self._child: Child | None = None
        self._setup: Setup | None = None
        self._profile: Profile | None = None
        self._needs_start = True

    def __enter__(self) -> Self:
        try:
            self._backend = self.target.backend
            if self._backend == "auto":
                self._spawn()
                self._backend = self._prepare("resolve_auto")
            self._load()
        except BaseException:
            self.stop()
            raise
        self.hang_seconds = self.target.hang_seconds or _HANG_SECONDS[self._backend]
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def setup(self) -> Setup:
        assert self._setup, "no engine has been started"
        return self._setup

    @property
    def profile(self) -> Profile:
        assert self._profile, "no engine has been started"
        return self._profile

    def start(self, setup: Setup) -> None:
        """Make this the engine that runs, unless it already is."""
        if setup == self._setup and not self._needs_start:
            return
        refuse_unobservable(setup.settings)
        if setup.front not in self.build.fronts:
            raise Unsupported(
                f"the {setup.front} front cannot be driven on vLLM {self.build.version}"
            )
        # Only the end of a process surely gives back a device's memory, and clears its errors.
        if self._child is None or (self._backend == "gpu" and self._setup):
            self._load()
        self._setup, self._needs_start = setup, True
        self._profile = self._prepare("start", setup)
        self._needs_start = False

    def patch(self, spelled: str) -> None:
        """Run another patch in this child, and in any that takes its place."""
        self.target, self._needs_start = replace(self.target, patch=spelled), True
        if self._child:
            self._prepare("patch", spelled)

    def run_script(self, path: str, output: str, model: str | None) -> int:
        """Its exit status. It gets a child in which no engine has run, and uses that child up."""
        if self._child is None or self._setup:
            self._load()
        status: int = self._call("run_script", path, output, model)
        self.stop()
        return status

    @property
    def notes(self) -> list[str]:
        patch = self.target.patch
        return [f"vLLM was changed in memory by {patch}"] if patch else []

    def reset(self) -> Snapshot:
        self.start(self.setup)
        snapshot: Snapshot = self._call("reset")
        if not _is_empty(snapshot):
            self._needs_start = True
            self.start(self.setup)
            if not _is_empty(snapshot := self._call("reset")):
                raise EngineError(f"a new engine does not start out empty: {snapshot}")
        return snapshot

    def apply(self, op: Op, tokens: Tokens) -> Observation:
        assert self._child
        try:
            seen: Observation = self._child.call("apply", op, tokens, patience=self.hang_seconds)
        except ChildLost as lost:
            self.stop()
            return Observation((lost.failure,), None)
        if seen.snapshot is None:
            self._needs_start = True
        return seen

    def tables_holding(self, names: Collection[str]) -> dict[str, tuple[str, ...]]:
        tables: dict[str, tuple[str, ...]] = self._call("tables_holding", names)
        return tables

    def _load(self) -> None:
        self._spawn()
        self.build: Build = self._prepare("load", self._backend)
        if self.target.patch:
            self._prepare("patch", self.target.patch)

    def _spawn(self) -> None:
        self.stop()
        python = self.target.python
        self._child = Child(python or Path(sys.executable), isolated=python is not None)

    def stop(self) -> None:
        """End the child. The next `start` makes a new one."""
        if self._child:
            self._child.stop()
        self._child, self._needs_start = None, True

    def _prepare(self, method: str, *arguments: object) -> Any:
        began = time.monotonic()
        try:
            return self._call(method, *arguments)
        finally:
            self.startup_seconds += time.monotonic() - began

    def _call(self, method: str, *arguments: object) -> Any:
        """Outside a transition, a lost child is a failure to start, not a finding."""
        assert self._child
        self._child.trim_log()
        try:
            return self._child.call(method, *arguments, patience=_START_SECONDS)
        except ChildLost as lost:
            self.stop()
            failure = lost.failure
            raise EngineError(
                f"the engine's process was lost during {method} ({failure.error}):\n{failure.stack}"
            ) from None


def _is_empty(snapshot: Snapshot) -> bool:
    return not snapshot.pending_finished and all(
        not any(pool.holders)
        and not pool.ref_counts
        and (pool.free is None or len(pool.free) + len(pool.reserved) == pool.capacity)
        for pool in snapshot.pools
    )
