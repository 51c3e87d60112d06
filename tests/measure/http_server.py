"""In the engine server: `vllm serve` on loopback, with no probes.

All that we do to it is choose when its core takes a step, so that requests arrive in a trace's
order on any machine. Real traffic can arrive in any such order.
"""

import json
import multiprocessing
import os
import socket
import sys
import time
from contextlib import contextmanager, suppress
from functools import wraps

import httpx
from vllm.entrypoints.cli import main as cli
from vllm.entrypoints.cli import serve  # noqa: F401 - once, and not in each server
from vllm.v1.engine.core import EngineCoreProc

from conformance.backends.weights import redraw_weights
from conformance.patching.edits import Changes

HOST = "127.0.0.1"
_FORK = multiprocessing.get_context("fork")
_ENVIRONMENT = {
    # The stand-in device is in this process's memory, which only a fork hands on.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_USE_RUST_FRONTEND": "0",
}
# It only ends an experiment that has gone wrong, with an error.
PATIENCE_SECONDS = 600


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server neither went on nor ended")
        time.sleep(0.002)


class Pacer:
    """Shared between the client and the core."""

    def __init__(self):
        self._permits, self._stepped = _FORK.Semaphore(0), _FORK.Semaphore(0)
        self._has_work = _FORK.RawValue("b")
        self._arrived, self._live = (_FORK.Array("c", 1 << 16) for _ in range(2))

    def install(self, redraws_weights):
        step, add, abort, run = (
            getattr(EngineCoreProc, name)
            for name in ("_process_engine_step", "add_request", "abort_requests", "run_busy_loop")
        )

        def step_if_permitted(core):
            if not self._permits.acquire(timeout=0.01):
                return False
            executed = step(core)
            self._publish(core)
            self._stepped.release()
            return executed

        @wraps(add)
        def add_request(core, request, *rest):
            add(core, request, *rest)
            self._publish(core)
            self._arrived.value += f"{request.request_id}\n".encode()

        @wraps(abort)
        def abort_requests(core, names):
            abort(core, names)
            self._publish(core)

        def run_busy_loop(core):
            if redraws_weights:
                core.model_executor.collective_rpc(lambda w: redraw_weights(w.get_model()))
            run(core)

        EngineCoreProc._process_engine_step = step_if_permitted
        EngineCoreProc.add_request, EngineCoreProc.abort_requests = add_request, abort_requests
        EngineCoreProc.run_busy_loop = run_busy_loop

    def _publish(self, core):
        live = (name for name, each in core.scheduler.requests.items() if not each.is_finished())
        self._has_work.value = core.has_work()
        self._live.value = "\n".join(live).encode()

    def arrivals(self, name):
        return self._arrived.value.count(name.encode())

    def is_live(self, name):
        return name.encode() in self._live.value

    def step(self, has_ended):
        if self._has_work.value and not has_ended():
            self._permits.release()
            wait_until(lambda: self._stepped.acquire(timeout=0.05) or has_ended())


class Server:
    def __init__(self, process, port, pacer):
        self._process, self.port, self.pacer = process, port, pacer

    def has_ended(self):
        return not self._process.is_alive()

    def is_healthy(self):
        with suppress(httpx.TransportError):
            url = f"http://{HOST}:{self.port}/health"
            return httpx.get(url, trust_env=False, verify=False, timeout=None).is_success
        return False


def _flag(name, value):
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def _serve(words, edits, pacer, redraws_weights):
    os.environ.update(_ENVIRONMENT)
    Changes().apply(edits)
    pacer.install(redraws_weights)
    sys.argv = ["vllm", "serve", *words]
    cli.main()


@contextmanager
def serving(arguments, edits, redraws_weights):
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    flags = {**arguments, "host": HOST, "port": port}
    words = [flags.pop("model"), *(_flag(*each) for each in flags.items())]
    pacer = Pacer()
    process = _FORK.Process(target=_serve, args=(words, edits, pacer, redraws_weights))
    process.start()
    server = Server(process, port, pacer)
    try:
        wait_until(lambda: server.has_ended() or server.is_healthy() or time.sleep(0.2))
        assert not server.has_ended(), f"vllm serve {' '.join(words)} did not start"
        yield server
    finally:
        process.terminate()
        process.join()
