"""A server script's `main`: start `vllm serve`, try ten times, and say how often the bug showed."""

import asyncio
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from conformance.export.parts import hooks
from conformance.export.parts.given import ENVIRONMENT, FLAGS, MODEL_FILES
from conformance.export.parts.serve_client import Clients

TRIES = 10


def serve(folder: str, port: int) -> None:
    sys.argv = ["vllm", "serve", folder, "--host=127.0.0.1", f"--port={port}", *FLAGS]
    sys.argv += f"--tokenizer={folder}/tokenizer", f"--chat-template={folder}/chat_template.jinja"
    import_module("vllm.entrypoints.cli.main").main()


def is_healthy(url: str) -> bool:
    try:
        return bool(urlopen(f"{url}/health", timeout=10).status == 200)
    except OSError:
        return False


def start(folder: str) -> tuple[Any, str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = multiprocessing.get_context("fork").Process(target=serve, args=(folder, port))
    server.start()
    while not is_healthy(url := f"http://127.0.0.1:{port}"):
        if not server.is_alive():
            raise RuntimeError("vllm serve did not start")
        time.sleep(0.2)
    return server, url


async def attempt(url: str, number: int) -> str | None:
    clients = Clients(url, number)
    async with clients.api:
        await hooks.requests(clients)
        await clients.finish()
        return await hooks.symptom(clients)


def main() -> int:
    os.environ.update(ENVIRONMENT)
    seen, server = [], None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer").mkdir()
        for name, text in MODEL_FILES.items():
            Path(folder, name).write_text(text)
        try:
            for number in range(TRIES):
                if not server:
                    server, url = start(folder)
                seen.append(asyncio.run(attempt(url, number)))
                if not is_healthy(url) or (seen[-1] and hooks.LASTS):
                    server.terminate()
                    server = server.join()
        except Exception as error:  # noqa: BLE001
            print(f"CANNOT TELL: this script stopped on {error!r}")
            return 3
        finally:
            if server:
                server.terminate()
                server.join()
    shown = [each for each in seen if each]
    verdict = f"FAIL: {shown[0]}" if shown else "PASS: the bug showed"
    print(f"{verdict} in {len(shown)} of {TRIES} tries")
    return int(bool(shown))


if __name__ == "__main__":
    sys.exit(main())
