"""The child process: it holds one engine, and answers the supervisor's calls one at a time."""

import ctypes
import faulthandler
import os
import pickle
import runpy
import signal
import sys
import traceback
from collections.abc import Collection
from multiprocessing.connection import Connection

from conformance.engines import EngineError, SettingsRefused, failures, loader, script_host
from conformance.engines.adapter import Adapter
from conformance.observation import Build, Observation, Profile, Setup, Snapshot, Tokens
from conformance.trace.errors import BadInput
from conformance.trace.ops import Op

_PR_SET_PDEATHSIG = 1


class _Host:
    _loader: loader.Loader
    _engine: Adapter

    def resolve_auto(self) -> str:
        return loader.resolve_auto()

    def load(self, backend: str) -> Build:
        self._loader = loader.Loader(backend)
        return self._loader.build

    def patch(self, spelled: str) -> None:
        path, _, argument = spelled.partition("::")
        runpy.run_path(path, {"ARGUMENT": argument}, run_name="__patch__")

    def run_script(self, path: str, output: str, model: str | None) -> int:
        return script_host.run_script(path, output, self._loader.script_args(model))

    def start(self, setup: Setup) -> Profile:
        if hasattr(self, "_engine"):
            self._engine.close()
            del self._engine
        try:
            self._engine = self._loader.start(setup)
        except Exception as error:
            failure = failures.failed(error)
            if "RepositoryNotFoundError" in failure.stack:
                raise BadInput(f"the hub has no model {setup.model!r}, or it is private") from None
            raise SettingsRefused(
                f"vLLM did not start: {failure.error} in {failure.where}: {failure.message}"
            ) from error
        return self._engine.profile

    def reset(self) -> Snapshot:
        return self._engine.reset()

    def apply(self, op: Op, tokens: Tokens) -> Observation:
        return self._engine.apply(op, tokens)

    def tables_holding(self, names: Collection[str]) -> dict[str, tuple[str, ...]]:
        return self._engine.tables_holding(names)


def serve(socket: int, stacks: int) -> None:
    if sys.platform == "linux":
        # A hung engine would not notice that its supervisor has gone.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(socket, False)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    connection, host = Connection(socket), _Host()
    while True:
        try:
            method, arguments = pickle.loads(connection.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            reply = getattr(host, method)(*arguments)
        except BadInput as error:
            reply = error
        except Exception as error:  # noqa: BLE001 - raised again in the supervisor
            traceback.print_exc()
            reply = _for_supervisor(error)
        connection.send_bytes(pickle.dumps(reply, protocol=5))


def _for_supervisor(error: Exception) -> EngineError:
    try:
        failure = failures.failed(error)
    except EngineError as ours:
        return ours
    return EngineError(f"vLLM could not be loaded or read: {failure.error}: {failure.message}")
