"""The manual's commands work as written, from a wheel that is installed outside the checkout.

Each is only given a smaller budget, and stand-ins for what the reader would have.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
import uv
import yaml

from conformance.cli.parser import parse
from conformance.releases.environments import CACHE_VARIABLE, cache_folder
from conformance.trace.fixtures import fixture_paths
from tests import trees
from tests.harness import NEWEST

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/development.md"})]
_COMMAND = re.compile(r"(?m)(?:^ *|\| `)((?:vllm-conformance|pytest --pyargs) [^`#\n]*)")
_SMALL = "--transitions=100 --workers=1 --seed=1"
_BUDGETS = {
    "fuzz": _SMALL,
    "diff": _SMALL,
    "bisect": f"--releases={NEWEST} --backend=sim",
    "--pyargs": f"--vllm-release={NEWEST} --vllm-backend=sim --vllm-transitions=100 "
    "--vllm-shards=1 -k 'test_search or test_fixture and abort-keeps-parent'",
}
_STAND_INS = {
    "Qwen/Qwen3-Next-80B-A3B-Instruct": "qwen3-next",
    "ssh=gpu1//python=/opt/venv/bin/python": "popen",
}
_FOR_HYBRIDS = """
class Mine(Lawful, base.SupportsHMA):
    request_finished_all_groups = Lawful.request_finished
"""
# Their engines are those of a vLLM that is installed beside us, which test_watch_command.py has.
_NOT_RUN = ("vllm-conformance watch -- ",)
_FINDS_A_BUG = ("replay finding", "bisect", "exec", "affects")


def commands_of(page):
    return [each.strip() for each in _COMMAND.findall(page.read_text().replace("\\\n", ""))]


def _scripts(node):
    if isinstance(node, dict | list):
        for each in node.values() if isinstance(node, dict) else node:
            yield from _scripts(each)
    elif isinstance(node, str):
        yield from re.findall(r"vllm-conformance (?:fuzz|diff) [^|>\n]*", node.replace("\\\n", ""))


def test_the_parser_takes_every_command_of_the_manual_and_the_examples():
    lines = [line for page in PAGES for line in commands_of(page)]
    for path in ROOT.glob("examples/*/*.yml"):
        lines += (own := list(_scripts(yaml.safe_load(path.read_text()))))
        assert own, path
    ours = [words for name, *words in map(shlex.split, lines) if name != "pytest"]
    assert len({parse(words).command for words in ours}) >= 10


def _install(source, folder):
    run = [uv.find_uv_bin(), "-q"]
    subprocess.run([*run, "venv", "--python", sys.executable, folder], cwd=folder, check=True)
    install = "pip", "install", "--compile-bytecode", "--python", folder / "bin/python", source
    subprocess.run([*run, *install], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Of the working tree, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in trees.git(ROOT, "ls-files", "-co", "--exclude-standard").splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copy(ROOT / name, folder / name)
    trees.git(folder, "init")
    trees.commit(folder, "all")
    return folder


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    out = tmp_path_factory.mktemp("wheel")
    subprocess.run([uv.find_uv_bin(), "-q", "build", "--wheel", "-o", out, repository], check=True)
    return _install(next(out.glob("*.whl")), tmp_path_factory.mktemp("from-wheel"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "vllm-main").symlink_to(trees.copy_of(NEWEST, folder / "vllm"))
    return folder


def _fill(folder):
    shutil.copy(fixture_paths()["parallel-sampling-abort-keeps-parent"], folder / "finding.toml")
    connector = (ROOT / "tests/cases/lawful_connector.py").read_text()
    (folder / "mine.py").write_text(connector + _FOR_HYBRIDS)
    (folder / "known.toml").write_text("format = 1\n")
    (folder / "serve.yaml").write_text("model: llama\nmax-model-len: 256\n")
    (folder / "requests.jsonl").write_text('{"prompt": "Hello", "output_tokens": 4}\n')


def _exit_code(line, installed, home, folder):
    for theirs, ours in _STAND_INS.items():
        line = line.replace(theirs, ours)
    own = {"HOME": str(home), "PATH": f"{installed}/bin:{os.environ['PATH']}"}
    environment = {**os.environ, **own, CACHE_VARIABLE: str(cache_folder())}
    environment.pop("PYTHONPATH", None)
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        port, name = held.getsockname()[1], line.split()[1]
        more = f"--port={port}" if name == "watch" else _BUDGETS.get(name, "")
        shell = ["bash", "-c", f"exec {line} {more}"]
        with subprocess.Popen(shell, cwd=folder, env=environment) as process:
            try:
                if name == "watch":
                    _ask_and_stop(process, port)
                return process.wait(900)
            finally:
                process.terminate()


def _ask_and_stop(process, port):
    body = json.dumps({"prompt": [1, 2], "max_tokens": 2}).encode()
    url, deadline = f"http://127.0.0.1:{port}/v1/completions", time.monotonic() + 600
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            urlopen(Request(url, body, {"Content-Type": "application/json"}), timeout=60).close()
            return process.send_signal(signal.SIGTERM)
        time.sleep(1)


@pytest.mark.nightly
@pytest.mark.vllm
@pytest.mark.parametrize("page", list(filter(commands_of, PAGES)), ids=lambda page: page.stem)
def test_a_pages_commands_run_in_order(page, from_wheel, home, tmp_path):
    _fill(tmp_path)
    lines = [line for line in commands_of(page) if not line.startswith(_NOT_RUN)]
    wanted = {line: int(line.partition(" ")[2].startswith(_FINDS_A_BUG)) for line in lines}
    assert {line: _exit_code(line, from_wheel, home, tmp_path) for line in lines} == wanted


@pytest.mark.nightly
@pytest.mark.vllm
def test_a_git_url_installs_what_the_wheel_does(repository, from_wheel, home, tmp_path):
    def files(environment):
        package = next(environment.glob("lib/*/site-packages/conformance"))
        paths = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(package): path.read_bytes() for path in paths}

    from_git = _install(f"git+{repository.as_uri()}", tmp_path)
    assert files(from_git) == files(from_wheel)
    assert _exit_code("vllm-conformance fuzz --backend sim", from_git, home, tmp_path) == 0
