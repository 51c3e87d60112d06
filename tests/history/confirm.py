"""Confirm that vLLM's own test passes on the release, and fails once its fix is undone.

python -m tests.history.confirm [NAME...]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

import uv

import conformance
from conformance.releases import environments, file_locks
from tests.harness import python_of
from tests.history import RELEASE, fixes

INDEX = "https://pypi.org/simple/vllm/"
PACKAGES = ("pytest", "pytest-asyncio", "tblib", "msgpack", "ray")
VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONDONTWRITEBYTECODE": "1",
}


def downloaded_source(cache):
    folder = cache / f"vllm-{RELEASE}"
    if not folder.exists():
        with urlopen(INDEX, timeout=60) as page:
            link = re.search(rf'href="([^"]*{folder.name}\.tar\.gz)', page.read().decode())[1]
        with (
            tempfile.TemporaryDirectory(dir=cache) as partial,
            urlopen(urljoin(INDEX, link), timeout=60) as download,
            tarfile.open(fileobj=download, mode="r|gz") as archive,
        ):
            archive.extractall(partial, filter="data")
            Path(partial, folder.name).rename(folder)
    return folder


def installed_packages(cache, python):
    folder = cache / "+".join(PACKAGES)
    if not (folder / "ready").exists():
        install = [uv.find_uv_bin(), "pip", "install", "--quiet", "--compile-bytecode"]
        where = ["--python", python, "--target", folder]
        subprocess.run([*install, *where, *PACKAGES], cwd=cache, check=True)
        (folder / "ready").touch()
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every fix")
    parser.add_argument("--source", type=Path, help=f"vLLM {RELEASE}'s unpacked sdist")
    parser.add_argument("--seconds", type=int, default=120, help="the limit for each run")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep pytest's output")
    options = parser.parse_args()
    known = {name: fix for name, fix in fixes().items() if fix.test}
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no such fix with a test: {', '.join(unknown)}")

    python = python_of(RELEASE)
    cache = environments.cache_folder() / "history"
    cache.mkdir(parents=True, exist_ok=True)
    with file_locks.acquired(cache / ".lock", "another confirmation", print):
        source = options.source or downloaded_source(cache)
        packages = installed_packages(cache, python)

    # The run's folder has vLLM's tests but not its source, so the installed vLLM is imported.
    with tempfile.TemporaryDirectory() as scratch:
        for path in (source / "tests", source / "pyproject.toml", Path(*conformance.__path__)):
            Path(scratch, path.name).symlink_to(path.resolve())
        logs = (options.logs or Path(scratch)).resolve()
        logs.mkdir(parents=True, exist_ok=True)
        plan = {
            "fixes": [known[name]._asdict() for name in options.names or known],
            "seconds": options.seconds,
            "logs": str(logs),
        }
        done = subprocess.run(
            [python, "-P", Path(__file__).with_name("confirm_in_vllm.py").resolve()],
            input=json.dumps(plan),
            text=True,
            cwd=scratch,
            env=os.environ | VARIABLES | {"PYTHONPATH": f"{scratch}{os.pathsep}{packages}"},
        )
    return int(done.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
