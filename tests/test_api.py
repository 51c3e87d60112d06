"""The Python interface, through the very examples in docs/api.md."""

import re
from pathlib import Path

import hypothesis
import pytest
from hypothesis.database import InMemoryExampleDatabase

from conformance import api
from conformance.extensions import ADDED
from conformance.process.supervisor.supervised import PATCH_VARIABLE
from tests.faults.catalog import patch_for
from tests.harness import NEWEST, as_json, command, command_json

EXAMPLES = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/api.md").read_text(), re.S
)
REPLAY, TEST_CASE, INVARIANT, MACHINE, PROBE = EXAMPLES


def test_replay(shared_engines):
    exec(REPLAY, names := {})
    assert [(f.invariant, f.kind, f.known) for f in names["findings"]][:1] == [
        ("finished-id-delivery", "lost", True)
    ]


OWN_CHECKS = """
from hypothesis import stateful

@invariant("x-spy")
def spy(transition):
    if any(request.id.startswith("twin") for request in transition.requests):
        yield "seen", "the added rule ran"

@use_machine
class Mine(MyMachine):
    rules_run = 0

    @stateful.invariant()
    def Few_are_live(self):
        assert len(self.live_ids()) < 2, "too many"

    @stateful.invariant()
    def own_state_is_read(self):
        assert self.rules_run == 0
"""


@pytest.mark.vllm
def test_a_plugins_rule_and_both_kinds_of_its_invariants_give_findings_that_replay(tmp_path):
    # No built-in rule uses such an ID.
    machine = MACHINE.replace("self.new_id()", "'twin' + self.new_id()")
    (tmp_path / "mine.py").write_text(INVARIANT + machine + OWN_CHECKS)
    flags = ("--vllm=0.7.3", "--backend=cpu", "--plugin=mine.py")
    search = ("--transitions=1500", "--seed=1", "--workers=1")
    status, result = command_json("fuzz", *flags, *search, cwd=tmp_path)
    assert (status, result["problem"], result["transitions"] >= 1500) == (1, None, True)
    new = [each for each in result["findings"] if not each["known"]]
    assert {each["invariant"] for each in new} == {"x-spy", "x-few-are-live"}
    assert all(each["ops"] <= (1 if each["invariant"] == "x-spy" else 2) for each in new)
    _, again = command_json("replay", *(each["trace"] for each in new), *flags, cwd=tmp_path)
    assert [each["reproduces"] for each in again["replays"]] == [True] * len(new)


def test_a_plugins_probe_is_what_the_checks_read(command_here, tmp_path, monkeypatch):
    # So that what the plugin sets is put back.
    monkeypatch.setattr(ADDED, "worker_probe", None)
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
        f"from conformance import api\napi.use_worker_probe('{tmp_path}/leaky.py:Slots')"
    )
    words = ("free-called-twice", f"--vllm={NEWEST}", "--backend=sim", "--plugin=mine.py")
    _, result = as_json(command_here("replay", *words, "--json"))
    assert "worker rows, finish: kept in the worker" in [f["cause"] for f in result["findings"]]


def run_test_case(**settings):
    exec(TEST_CASE, names := {})
    case = names["TestMyVllm"]()
    case.seed, case.settings = 1, hypothesis.settings(case.settings, derandomize=False, **settings)
    case.engines = 1
    case.runTest()


def test_the_test_case_passes_then_raises_shrinks_and_remembers(shared_engines, monkeypatch):
    run_test_case(max_examples=4, database=None)
    monkeypatch.setenv(PATCH_VARIABLE, patch_for("abort-not-reported"))
    short = {"stateful_step_count": 3, "database": InMemoryExampleDatabase()}

    def failing_rules(*phases):
        with pytest.raises(AssertionError, match=r"^finished-id-delivery:") as failed:
            run_test_case(phases=[hypothesis.Phase[each] for each in phases], **short)
        notes = "\n".join(failed.value.__notes__)
        assert 'op = "add"' in notes[notes.rindex("format = 1") :]
        return re.findall(r"state\.(?!teardown).*", notes)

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
