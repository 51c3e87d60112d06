"""The command, up to the point where it would load vLLM."""

import shlex
import subprocess
import sys

import pytest

from conformance.releases.environments import CACHE_VARIABLE
from tests.harness import COMMAND, command


def test_help_imports_nothing_heavy():
    done = command("fuzz", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "--time" in done.stdout
    assert "conformance" in imported
    assert not imported & {"vllm", "torch", "hypothesis", "rich", "pytest"}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("fuzz --model jambo", 2, "--model: unknown model 'jambo'; did you mean 'jamba'?"),
        ("fuzz --model jamba --vllm 0.36.0", 2, "vLLM 0.36.0 has no jamba"),
        ("fuzz --vllm 0.34.O", 2, "unknown vLLM release '0.34.O'; did you mean '0.34.0'?"),
        ("fuzz --backend gpus", 2, "did you mean 'gpu'?"),
        ("fuzz --time soon", 2, "--time: expected a time above zero"),
        ("fuzz --seed=-1", 2, "--seed: must be at least 0"),
        ("fuzz --engine max_num_seq=4", 2, "did you mean 'max_num_seqs'?"),
        ("fuzz --engine max_num_seqs", 2, "expected KEY=VALUE"),
        ("fuzz --out /dev/null/x", 2, "cannot write to /dev/null/x"),
        ("fuzz --assume-version main", 2, "is not a version"),
        ("fuzz --engine data_parallel_rank=1", 3, "cannot observe an engine with data_par"),
        ("fuzz --workers 0", 2, "--workers: must be at least 1"),
        ("fuzz --tx host", 2, "has none of popen, ssh=HOST"),
        ("fuzz --known nothing.toml", 2, "nothing.toml: cannot be read"),
        ("report .", 2, "has no campaign.json"),
        ("fuzz --vllm 0.7.3 --backend sim", 3, "the sim backend needs the V1 engine"),
        ("replay nothing.toml", 2, "unknown trace file or fixture 'nothing.toml'"),
        ("replay .", 2, "this folder holds no .toml file"),
        ("envs prune 0.7.3", 2, "0.7.3"),
        ("fuzz --model ~nobody-of-that-name/m", 2, "does not exist"),
        ("fuzz --transitions 0", 2, "--transitions: must be at least 1"),
        ("fuzz --vllm ~nobody-of-that-name/vllm", 2, "--vllm: there is no folder"),
        ("fuzz --vllm 0.36.0 --baseline .", 2, "--baseline: '.' is not a source tree"),
        ("fuzz --rename deferred_frees=x", 2, "--rename: expected a full name"),
        ("replay nothing.toml --git-bisect", 125, "unknown trace file"),
        ("replay free-called-twice --vllm 0.7.3 --backend sim --git-bisect", 125, "V1 engine"),
    ],
)
def test_bad_input_is_refused_before_anything_is_installed(tmp_path, arguments, status, message):
    cache = tmp_path / "cache"
    done = command(*arguments.split(), cwd=tmp_path, env={CACHE_VARIABLE: str(cache)})
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not cache.exists()


@pytest.mark.parametrize("words", ["envs", "--help"])
@pytest.mark.parametrize("redirection", [">/dev/full", ">/dev/full 2>&1", ">&-", ">&- 2>&-"])
def test_output_that_cannot_be_written_is_no_violation(tmp_path, words, redirection):
    line = f"{CACHE_VARIABLE}=. {shlex.join(COMMAND)} {words} {redirection}"
    done = subprocess.run(["sh", "-c", line], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (3, False)
    assert "2>" in redirection or "standard output" in done.stderr


def test_a_log_that_cannot_be_written_keeps_the_exit_status(tmp_path):
    line = f"{shlex.join(COMMAND)} replay nothing.toml 2>/dev/full"
    assert subprocess.run(["sh", "-c", line], cwd=tmp_path).returncode == 2


def test_the_plugin_leaves_another_project_as_it_was(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import sys\n"
        "def test_it(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('vllm_conformance')\n"
        "    ours = {name for name in sys.modules if name.startswith('conformance')}\n"
        "    plugins = {'conformance.plugin', 'conformance.watch.plugin'}\n"
        "    assert ours == {'conformance', 'conformance.watch', *plugins}\n"
    )
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(pytest_command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "vllm" not in done.stdout


def test_a_misspelt_flag_gets_the_nearest_one():
    done = command("fuzz", "--tiem", "30s")
    assert (done.returncode, "did you mean '--time'?" in done.stderr) == (2, True)
