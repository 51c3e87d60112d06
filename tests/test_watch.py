"""The monitor on a plain `vllm.LLM`, which no trace drives."""

import json
from pathlib import Path

import pytest

from conformance.check.monitor import REMEMBERED
from conformance.process.supervisor.script import run_script
from conformance.trace.fixtures import shipped_fixtures
from tests.faults.stored import invariants_of
from tests.harness import NEWEST


@pytest.fixture
def watched(engine_for, tmp_path):
    def run(call, backend="sim", model="nemotron-h", fault=""):
        script = tmp_path / "program.py"
        root = str(Path(__file__).parents[1])
        script.write_text(
            f"import sys\nsys.path.append({root!r})\nfrom tests import plain_llm\nplain_llm.{call}"
        )
        engine = engine_for(NEWEST, backend, fault)
        done = run_script(engine, script, model)
        results = [line for line in done.output.splitlines() if line.startswith('{"transitions"')]
        assert results and (fault or done.status == 0), done.output
        return json.loads(results[0])

    return run


@pytest.mark.parametrize(
    ("backend", "model", "requests"),
    [("sim", "nemotron-h", 600), ("sim", "gemma3", 600), ("cpu", "nemotron-h", 16)],
)
def test_a_sound_engine_gives_no_finding(watched, backend, model, requests):
    result = watched(f"serve({requests})", backend, model)
    assert not result["found"], result["messages"]
    assert result["transitions"] > 2 * requests


@pytest.mark.parametrize(
    "fault",
    [
        "abort-keeps-blocks",
        "abort-not-reported",
        "finished-ids-never-cleared",
        "free-called-twice",
        "one-token-too-few",
        "salt-left-out-of-hash",
        "unknown-abort-raises",
        # It shows only as the monitor forgets a request.
        "front-end-keeps-ids",
    ],
)
def test_a_planted_fault_is_named(watched, fault):
    (first, *_), *_ = watched(f"serve({2 * REMEMBERED})", fault=fault)["found"]
    assert first in invariants_of(fault)


def test_a_real_bug_shows_with_its_fixtures_signature(watched):
    expect = shipped_fixtures()["parallel-sampling-abort-keeps-parent"].expect
    found = watched(f"serve({2 * REMEMBERED}, aborted_children=2)")["found"]
    assert found == [[expect.invariant, expect.kind, expect.cause]]


def test_memory_is_flat_over_twenty_thousand_requests(watched):
    result = watched(f"serve_for_long(20, {4 * REMEMBERED})")
    assert result["found"] == []
    early, late = result["sizes"][2:6], result["sizes"][-4:]
    # One pointer kept for each request would be twice this.
    assert max(late) - max(early) < 4 * 14 * 4 * REMEMBERED, result["sizes"]
