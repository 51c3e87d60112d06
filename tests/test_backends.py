"""The stand-ins against their references, and `sim` against the real model runner."""

import os
import subprocess
from pathlib import Path

import pytest
import uv

from conformance.search.search import Plan
from conformance.trace.ops import Add
from tests.beside import executions
from tests.harness import IN_PROCESS, Counted, known_on, python_of, visit

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def pytest_folder(tmp_path_factory):
    """The cached environments hold vLLM alone, and stay so."""
    folder = tmp_path_factory.mktemp("pytest")
    install = ["pip", "install", "-q", "--python", python_of("0.34.0"), "--target", folder]
    subprocess.run([uv.find_uv_bin(), *install, "pytest"], check=True)
    return folder


@pytest.mark.parametrize(
    ("version", "generation"),
    [("0.5.2", "v0"), ("0.7.3", "v0"), ("0.34.0", "v1"), ("0.35.0", "v1")],
)
@pytest.mark.vllm
def test_stand_ins_match_their_references(pytest_folder, version, generation):
    files = sorted((ROOT / "tests/backends").glob(f"test_cpu_{generation}*.py"))
    assert files
    done = subprocess.run(
        [
            python_of(version),
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "--noconftest",
            *files,
        ],
        env={**os.environ, "PYTHONPATH": str(pytest_folder)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]


def decisions(engine, setup, ops):
    engine.start(setup)
    # The tokens themselves are the model's, and differ.
    return [
        event._replace(work=[w._replace(tokens=w.tokens and len(w.tokens)) for w in event.work])
        for event in visit(engine, executions, ops)
    ]


def test_sim_gets_the_same_decisions_as_the_real_runner(engine_for):
    cpu, sim = engine_for("0.35.0", "cpu"), engine_for("0.35.0", "sim")
    search = Counted(cpu, Plan("nemotron-h", 3600, 2, known=known_on("0.35.0"), **IN_PROCESS), 30)
    search.run()
    compared = 0
    for setup, ops in search.operations:
        # Sampled children agree or part by chance, and so share cached blocks or do not.
        # So are drafts accepted or not.
        has_children = any(isinstance(op, Add) and op.n > 1 for op in ops)
        if has_children or "speculative_config" in setup.settings:
            continue
        real = decisions(cpu, setup, ops)
        assert real == decisions(sim, setup, ops), (setup, ops)
        compared += len(real)
    assert compared > 200
