"""The process that holds one engine, and answers the supervisor's calls one at a time."""

import gc
import runpy
import traceback
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from conformance.engines import EngineError, failures, loader
from conformance.engines.adapter import Adapter
from conformance.observation.profile import Build, Profile, Setup
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import Tokens
from conformance.process.engine_side import inherited, script_runner
from conformance.process.wire import Wire, packed
from conformance.trace.errors import BadInput
from conformance.trace.ops import STEP, Op


class EngineServer:
    _loader: loader.Loader
    _engine: Adapter
    _has_started = False

    devices = staticmethod(loader.devices)

    def load(self, backend: str) -> Build:
        if not hasattr(self, "_loader"):
            self._loader = loader.Loader(backend)
        return self._loader.build

    rename = staticmethod(inherited.rename)
    fix = staticmethod(inherited.fix)

    def patch(self, spelled: str) -> None:
        path, _, argument = spelled.partition("::")
        runpy.run_path(path, {"ARGUMENT": argument}, run_name="__patch__")

    def run_script(self, path: str, output: str, model: str | None) -> int:
        return script_runner.run_script(path, output, self._loader.script_args(model))

    def start(self, setup: Setup, probe: str | None, copies_at_once: bool) -> Profile:
        if hasattr(self, "_engine"):
            self._engine.close()
            del self._engine
        try:
            self._engine = self._loader.start(setup, probe, copies_at_once)
        except Exception as error:
            if "RepositoryNotFoundError" in traceback.format_exc():
                raise BadInput(f"the hub has no model {setup.model!r}, or it is private") from None
            raise failures.at_start(error) from error
        if not self._has_started:
            self._has_started = True
            # What it imported on the way need not be scanned each time an engine is collected.
            gc.freeze()
        return self._engine.profile

    def reset(self) -> Snapshot:
        self._sent = self._engine.reset()
        return self._sent

    def apply(self, op: Op = STEP, tokens: Tokens = ()) -> tuple[Any, ...]:
        seen, before = self._engine.apply(op, tokens), self._sent
        self._sent = seen.snapshot or before
        return packed(seen, before)

    def tables_holding(self, names: Collection[str]) -> dict[str, tuple[str, ...]]:
        return self._engine.tables_holding(names)


def answer(wire: Wire, owner: object) -> None:
    """Call the owner's methods for the other side, until it hangs up."""
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = wire.receive()
            try:
                reply = getattr(owner, method)(*arguments)
            except BadInput as error:
                reply = error
            except Exception as error:  # noqa: BLE001 - raised again in the supervisor
                traceback.print_exc()
                reply = _for_supervisor(error)
            wire.send(reply)


def _for_supervisor(error: Exception) -> EngineError:
    if isinstance(failure := failures.theirs_or_ours(error), EngineError):
        return failure
    place = "".join(traceback.format_tb(error.__traceback__, limit=-1)).rstrip()
    what = f"{failure.error}: {failure.message}"
    return EngineError(f"vLLM could not be loaded or read: {what}\n{place}")
