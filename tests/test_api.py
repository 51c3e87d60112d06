"""The Python interface, through the very examples in docs/api.md."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from conformance import api
from conformance.process.supervisor.supervised import PATCH_VARIABLE
from tests.faults.catalog import patch_for
from tests.harness import command, command_json

EXAMPLES = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/api.md").read_text(), re.S
)
REPLAY, TEST_CASE, INVARIANT, MACHINE, PROBE = EXAMPLES


@pytest.mark.vllm
def test_replay():
    exec(REPLAY, names := {})
    assert [(f.invariant, f.kind, f.known) for f in names["findings"]][:1] == [
        ("finished-id-delivery", "lost", True)
    ]


@pytest.mark.vllm
def test_an_added_rule_trips_an_added_invariant_and_its_trace_replays(tmp_path):
    # No built-in rule uses such an ID.
    spy = """
@invariant("x-spy")
def spy(transition):
    if any(request.id.startswith("twin") for request in transition.requests):
        yield "seen", "the added rule ran"
"""
    machine = MACHINE.replace("self.new_id()", "'twin' + self.new_id()")
    (tmp_path / "mine.py").write_text(INVARIANT + machine + spy)
    flags = ("--vllm=0.5.3", "--backend=cpu", "--plugin=mine.py")
    search = ("--time=5s", "--seed=1", "--workers=1", "--shrink-time=20s")
    status, result = command_json("fuzz", *flags, *search, cwd=tmp_path)
    (found,) = (each for each in result["findings"] if each["invariant"] == "x-spy")
    assert (status, found["ops"]) == (1, 1)
    assert command_json("replay", found["trace"], *flags, cwd=tmp_path)[1]["replays"][0][
        "reproduces"
    ]


@pytest.mark.vllm
def test_a_failing_invariant_of_a_plugins_machine_is_a_finding_that_replays(tmp_path):
    (tmp_path / "mine.py").write_text("""
from hypothesis.stateful import invariant
from conformance.api import Machine, use_machine

@use_machine
class Mine(Machine):
    rules_run = 0

    @invariant()
    def Few_are_live(self):
        assert len(self.live_ids()) < 2, "too many"

    @invariant()
    def own_state_is_read(self):
        assert self.rules_run == 0
""")
    flags = ("--vllm=0.5.3", "--backend=cpu", "--plugin=mine.py")
    search = ("--transitions=1000", "--seed=1", "--workers=1")
    status, result = command_json("fuzz", *flags, *search, cwd=tmp_path)
    (found,) = (each for each in result["findings"] if not each["known"])
    assert (status, result["problem"], result["transitions"] >= 1000) == (1, None, True)
    assert (found["invariant"], found["ops"] <= 2) == ("x-few-are-live", True)
    _, again = command_json("replay", found["trace"], *flags, cwd=tmp_path)
    assert again["replays"][0]["reproduces"]


@pytest.mark.vllm
def test_a_plugins_probe_is_what_the_checks_read(tmp_path):
    # vLLM's own runner stands in for a plugin's, with one slot that it never gives back.
    leaky = PROBE.replace("self.runner.slot_of", "self.runner.req_states.req_id_to_index")
    leaky = leaky.replace("self.runner.num_slots", "4").replace(
        "self.runner.clear()", "self.all = {}"
    )
    leaky = leaky.replace(
        "        return ", "        self.all |= held\n        held = self.all\n        return "
    )
    (tmp_path / "leaky.py").write_text(leaky)
    (tmp_path / "mine.py").write_text(
        "from conformance.api import use_worker_probe\nuse_worker_probe('leaky.py:Slots')"
    )
    words = ("free-called-twice", "--vllm=0.35.0", "--backend=sim", "--plugin=mine.py")
    _, result = command_json("replay", *words, cwd=tmp_path)
    assert "worker rows, finish: kept in the worker" in [f["cause"] for f in result["findings"]]


@pytest.mark.vllm
def test_the_test_case_passes_then_raises_shrinks_and_remembers(tmp_path):
    def run(source, fault=""):
        (tmp_path / "test_mine.py").write_text(source)
        environment = {**os.environ, PATCH_VARIABLE: patch_for(fault)}
        words = [sys.executable, "-m", "pytest", "-q", "--hypothesis-profile=default"]
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert "1 passed" in run(TEST_CASE).stdout

    def failing_rules(*phases):
        short = f"stateful_step_count=3, phases=[hypothesis.Phase[p] for p in {phases}]"
        settings = f"    settings = hypothesis.settings(api.TestCase.settings, {short})"
        source = f"import hypothesis\n{TEST_CASE}    seed = 1\n{settings}"
        failed = run(source, "abort-not-reported").stdout
        assert "AssertionError: finished-id-delivery:" in failed
        assert 'op = "add"' in failed[failed.rindex("format = 1") :]
        return re.findall(r"^E .*?(state\.(?!teardown).*)", failed, re.M)

    as_drawn, shrunk = failing_rules("generate"), failing_rules("generate", "shrink")
    # Hypothesis promises a simpler example, and not the simplest.
    after, before = (sum(map(int, re.findall(r"=(\d+)", str(each)))) for each in (shrunk, as_drawn))
    assert shrunk and after < before
    assert failing_rules("reuse") == shrunk


def test_mistakes_are_named(tmp_path):
    with pytest.raises(api.BadInput, match="x-my-rule"):
        api.invariant("slot-count")
    with pytest.raises(api.BadInput, match="did you mean"):
        api.replay("free-called-twise")
    done = command("fuzz", "--plugin=missing.py", cwd=tmp_path)
    assert (done.returncode, "the plugin missing.py" in done.stderr) == (2, True)
