"""Run `watch` around a real server, as an operator would."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import psutil

from conformance.process.supervisor.environment import PRIVATE
from tests.harness import COMMAND, NEWEST, PATCH_VARIABLE, python_of

PROGRAMS = Path(__file__).parent
MARKER = "zebra7391marker"  # in every salt and key, and in every prompt that is text
SMALL = "--max-model-len=96 --max-num-seqs=8 --block-size=4 --max-num-batched-tokens=32"


class Server:
    def __init__(self, process, port, out):
        self.process, self.url, self.out = process, f"http://127.0.0.1:{port}", out

    def get(self, path):
        with urlopen(self.url + path, timeout=10) as answer:
            return answer.read().decode()

    def wait_until(self, holds, seconds=240):
        deadline = time.monotonic() + seconds
        while True:
            with suppress(OSError):
                if answer := holds():
                    return answer
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-3000:]
            time.sleep(0.2)

    @property
    def log(self):
        return self.out.with_suffix(".log").read_text()

    @property
    def result(self):
        return json.loads((self.out / "result.json").read_text())

    def send(self, requests, *flags):
        """How many were answered, were hung up on, and failed."""
        client = [python_of(NEWEST), PROGRAMS / "client.py", self.url, MARKER, requests, *flags]
        done = subprocess.run(list(map(str, client)), capture_output=True, text=True, timeout=3000)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)

    def stop(self):
        """The exit code of `watch`, and its result."""
        # Once the server has ended of itself, a signal would be for `watch`.
        with suppress(OSError):
            self.get("/health")
            self.process.send_signal(signal.SIGTERM)
        return self.process.wait(900), self.result


@contextmanager
def serving(out, model, flags, *own, backend="sim", patch=None, version=NEWEST, env=None):
    """`flags` are vLLM's, and `own` are those of `watch`."""
    # Held until the end, so that no client is given this port while the server starts.
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    port = held.getsockname()[1]
    words = [*COMMAND, "watch", f"--vllm={version}", f"--backend={backend}", f"--out={out}", *own]
    words += ["--", "vllm", "serve", model, "--host=127.0.0.1", f"--port={port}"]
    words += [f"--api-key={MARKER}", "--disable-uvicorn-access-log", *flags.split()]
    variables = os.environ | PRIVATE | ({PATCH_VARIABLE: patch} if patch else {}) | (env or {})
    with out.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(words, env=variables, stdout=log, stderr=log)
    family = []
    try:
        server = Server(process, port, out)
        server.wait_until(lambda: server.get("/health") == "")
        family = psutil.Process(process.pid).children(recursive=True)
        yield server
    finally:
        held.close()
        with suppress(psutil.NoSuchProcess):
            family += psutil.Process(process.pid).children(recursive=True)
        for each in (process, *family):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def has_marker(server):
    """In any file in its folder, or any line of ours in its log."""
    texts = []
    for path in server.out.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            texts.append(path.read_text())
    of_vllm = re.compile(r"\(\w+ pid=\d+\)|(INFO|WARNING|ERROR) ")
    ours = (x for x in server.log.splitlines() if "vllm-conformance" in x or not of_vllm.match(x))
    return any(MARKER[:12] in text for text in (*texts, *ours))
