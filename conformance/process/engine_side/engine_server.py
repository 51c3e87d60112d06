"""The process that holds one engine, and answers the supervisor's calls one at a time.

One call may make many transitions: the supervisor sends a function to run beside the engine.
"""

import gc
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from conformance.drive import loader
from conformance.drive.adapter import Adapter
from conformance.drive.recipe import Recipe
from conformance.drive.served import Served, ServeLine
from conformance.drive.setup import Build, Setup
from conformance.drive.surface import Document, Surface
from conformance.errors import BadInput, EngineError, LeftUnfit, ResetRaised
from conformance.observation.events import Observation
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Census, Snapshot
from conformance.observation.tokens import Tokens
from conformance.probes import failures
from conformance.process.engine_side import inherited, script_runner
from conformance.process.wire import AHEAD, BACKEND_VARIABLE, Doing, HarnessFault, Question, Wire
from conformance.trace.ops import CallMethod, Op, ResetPrefixCache

# With Python's 700, the collector takes a twentieth of a search on `sim`.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_RESETS = (
    ResetPrefixCache(offloaded=True),
    CallMethod("reset_mm_cache"),
    CallMethod("reset_encoder_cache"),
)


class EngineServer:
    _loader: loader.Loader
    _engine: Adapter
    _modules = 0  # that the collector leaves alone
    wire: Wire
    log: Callable[[object], None]
    empty: Snapshot  # as the last reset left it
    kept: Any = None  # for visitors, from one call to the next
    lasting: tuple[object, Any] = None, None  # the same, from one engine to the next, and whose
    is_spoilt = False
    _outcome: object = None

    devices = staticmethod(loader.devices)

    def load(self, backend: str) -> Build:
        if not hasattr(self, "_loader"):
            self._loader = loader.Loader(backend)
        return self._loader.build

    def prepare_for_many(self) -> None:
        self._loader.prepare_for_many()

    fix = staticmethod(inherited.fix)

    def patch(self, spelled: str) -> Build:
        path, _, argument = spelled.partition("::")
        with self._loader.patching():
            runpy.run_path(path, {"ARGUMENT": argument}, run_name="__patch__")
        return self._loader.build

    def serve_settings(self, line: ServeLine) -> Served:
        return self._loader.serve_settings(line)

    def run_script(self, path: str, output: str, model: str | None) -> int:
        os.environ[BACKEND_VARIABLE] = self._loader.build.backend
        if self._loader.build.backend != "gpu":
            # The stand-in device is in this process's memory, which only a fork hands on.
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        return script_runner.run_script(path, output, self._loader.script_args(model))

    def surface(self) -> Surface | None:
        return self._loader.surface()

    def document(self) -> Document:
        return self._loader.document()

    def start(
        self, setup: Setup, probe: str | None, copies_at_once: bool, is_shown: bool
    ) -> Profile:
        self.kept = None
        if hasattr(self, "_engine"):
            self._engine.close()
            del self._engine
        if self._modules and self._modules != len(sys.modules):
            gc.collect()
            self._stop_scanning()
        try:
            self._engine = self._loader.start(setup, probe, copies_at_once, is_shown)
        except Exception as error:
            if "RepositoryNotFoundError" in traceback.format_exc():
                raise BadInput(f"the hub has no model {setup.model!r}, or it is private") from None
            raise failures.at_start(error) from error
        if not self._modules:
            self._stop_scanning()
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        return self._engine.profile

    def _stop_scanning(self) -> None:
        """What an engine has imported need not be scanned each time that one is collected."""
        gc.freeze()
        self._modules = len(sys.modules)

    @property
    def profile(self) -> Profile:
        return self._engine.profile

    def recipe(self) -> Recipe | None:
        return self._engine.recipe()

    def reset(self) -> None:
        self.kept, self._outcome, self.is_spoilt = None, None, False
        try:
            self.empty = self._engine.reset()
        except Exception as error:
            failure = failures.failed(error)
            what = f"{failure.error} in {failure.where}"
            raise ResetRaised(f"emptying the engine between examples raised {what}") from error
        if not _is_empty(self.empty):
            raise LeftUnfit(f"a new engine does not start out empty: {self.empty}")

    def visit(self, function: Callable[..., object], *arguments: object) -> tuple[object, bool]:
        """What the function returns or raises, and whether the engine is left unfit to go on."""
        self.visit_ahead(function, *arguments)
        outcome, self._outcome = self._outcome, None
        return outcome, self.is_spoilt

    def visit_ahead(self, function: Callable[..., object], *arguments: object) -> None:
        """If it raises, the next visit gives that, and does nothing else."""
        if isinstance(self._outcome, Exception):
            return
        try:
            self._outcome = function(self, *arguments)
        except (BadInput, EngineError) as error:
            self._outcome = error
        except Exception:  # noqa: BLE001 - raised again in the supervisor
            self._outcome = HarnessFault(traceback.format_exc())

    def ask(self, about: object) -> Any:
        self.wire.send(Question(about))
        return self.wire.receive()

    def apply(self, op: Op, tokens: Tokens) -> Observation:
        self.is_spoilt = True
        try:
            seen = self._engine.apply(op, tokens)
        except Exception as error:
            raise _for_supervisor(error) from error
        self.is_spoilt = seen.snapshot is None
        return seen

    def turn_to(self, engine: int) -> None:
        self._engine = self._engine.turn_to(engine)

    def whole_snapshot(self) -> Snapshot:
        with self._reading("whole_snapshot"):
            return self._engine.whole_snapshot()

    def tables_holding(self, names: Collection[str]) -> dict[str, tuple[str, ...]]:
        with self._reading("tables_holding"):
            return self._engine.tables_holding(names)

    def census(self, after_reset: bool = False) -> Census:
        with self._reading("census"):
            for op in _RESETS if after_reset else ():
                if self.is_spoilt or not self.apply(op, ()).snapshot:
                    return {}
            return self._engine.census()

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        self.log(Doing(what))
        try:
            yield
        except Exception as error:
            raise _for_supervisor(error) from error


def _is_empty(snapshot: Snapshot) -> bool:
    return not snapshot.pending_finished and all(
        not any(pool.holders)
        and not pool.ref_counts
        and (pool.free is None or len(pool.free) + len(pool.reserved) == pool.capacity)
        for pool in snapshot.pools
    )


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
            if method != AHEAD:
                wire.send(reply)


def _for_supervisor(error: Exception) -> EngineError:
    if isinstance(failure := failures.theirs_or_ours(error), EngineError):
        return failure
    place = "".join(traceback.format_tb(error.__traceback__, limit=-1)).rstrip()
    what = f"{failure.error}: {failure.message}"
    return EngineError(f"vLLM could not be loaded or read: {what}\n{place}")
