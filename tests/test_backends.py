"""The stand-ins against their references, and `sim` against the real model runner."""

import os
import subprocess
from math import inf
from pathlib import Path

import pytest
import uv

from conformance.drive.setup import Setup
from conformance.run.replay import replay
from conformance.search.search import Plan
from conformance.trace.model import PRESETS, Trace
from conformance.trace.ops import Abort, Add, Finish, Prefix, Step
from tests.beside import executions
from tests.harness import (
    BEFORE_NEWEST,
    IN_PROCESS,
    NEWEST,
    Counted,
    known_on,
    nightly,
    python_of,
    visit,
)

ROOT = Path(__file__).parents[1]
_OTHER_PRESETS = " or ".join(each for each in PRESETS if each != "nemotron-h")
# Each preset is held to its reference once. The other schedules are tried on one hybrid.
OF_ONE_HYBRID = f"test_batched_equals_solo or not ({_OTHER_PRESETS})"


@pytest.fixture(scope="module")
def pytest_folder(tmp_path_factory):
    """The cached environments hold vLLM alone, and stay so."""
    folder = tmp_path_factory.mktemp("pytest")
    install = ["pip", "install", "-q", "--python", python_of(NEWEST), "--target", folder]
    subprocess.run([uv.find_uv_bin(), *install, "--compile-bytecode", "pytest"], check=True)
    return folder


@pytest.mark.parametrize(
    ("version", "generation", "chosen"),
    [
        pytest.param(NEWEST, "v1", OF_ONE_HYBRID, id="newest"),
        pytest.param("0.7.3", "v0", "test_presets or test_cpu_v0_state", id="v0"),
        *(nightly(each, "v0", "") for each in ("0.5.2", "0.7.3")),
        *(nightly(each, "v1", "") for each in (NEWEST, *BEFORE_NEWEST)),
    ],
)
@pytest.mark.vllm
def test_stand_ins_match_their_references(pytest_folder, version, generation, chosen):
    files = sorted((ROOT / "tests/backends").glob(f"test_cpu_{generation}*.py"))
    assert files
    flags = ("-q", "-p", "no:cacheprovider", "--noconftest", "-k", chosen)
    done = subprocess.run(
        [python_of(version), "-m", "pytest", *flags, *files],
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


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_sim_gets_the_same_decisions_as_the_real_runner(engine_for, async_scheduling):
    sizes = {"block_size": 4, "max_model_len": 48, "max_num_batched_tokens": 16, "max_num_seqs": 4}
    settings = {**sizes, "num_gpu_blocks_override": 22, "async_scheduling": async_scheduling}
    setup = Setup("nemotron-h", "sync", {**settings, "enable_prefix_caching": True})
    ops = Add("a", 21, 3), Finish("a"), Add("b", 22, 12, prefix=Prefix("a", 20))
    ops += Add("c", 6, 20, count=3), Step(9), Abort("c0"), Step(30)
    real, made_up = (decisions(engine_for(NEWEST, each), setup, ops) for each in ("cpu", "sim"))
    assert real == made_up
    assert len(real) > 25
    trace = Trace(ops, setup.settings, setup.model)
    reached = replay(engine_for(NEWEST, "sim"), trace).result.reached
    assert reached["prefix cache hit"] and reached["preemption"]


def raises_in_the_model(engine, setup, ops):
    """Such a known bug of vLLM ends the real run early. On `sim` there is no model to raise."""
    findings = replay(engine, Trace(ops, setup.settings, setup.model)).result.findings
    listed = [each for each in findings if each.signature in known_on(NEWEST).candidates]
    return any("vllm/model_executor/" in each.violation.detail for each in listed)


@pytest.mark.nightly
def test_sim_gets_the_same_decisions_throughout_a_search(engine_for):
    cpu, sim = engine_for(NEWEST, "cpu"), engine_for(NEWEST, "sim")
    search = Counted(cpu, Plan("nemotron-h", inf, 2, known=known_on(NEWEST), **IN_PROCESS), 30)
    search.run()
    compared = 0
    for setup, ops in search.operations:
        # Sampled children agree or part by chance, and so share cached blocks or do not.
        # So are drafts accepted or not.
        has_children = any(isinstance(op, Add) and op.n > 1 for op in ops)
        if has_children or "speculative_config" in setup.settings:
            continue
        real, made_up = decisions(cpu, setup, ops), decisions(sim, setup, ops)
        if len(real) < len(made_up) and raises_in_the_model(cpu, setup, ops):
            del made_up[len(real) :]
        assert real == made_up, (setup, ops)
        compared += len(real)
    assert compared > 200
