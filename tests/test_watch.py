"""The watchers, in the process of a plain `vllm.LLM` which no trace drives."""

import json
from pathlib import Path

import pytest

from conformance import watch
from conformance.check.monitor import REMEMBERED
from conformance.process.supervisor.script import run_script
from conformance.trace.fixtures import shipped_fixtures
from tests.faults.stored import invariants_of
from tests.harness import NEWEST

_WIDE = "max_num_seqs=128, max_num_batched_tokens=2048, num_gpu_blocks_override=4000"


@pytest.fixture
def watched(engine_for, tmp_path):
    def run(call, backend="sim", model="nemotron-h", fault="", **variables):
        ours = {watch.FOLDER_VARIABLE: str(tmp_path), watch.SPOOL_VARIABLE: str(tmp_path / "spool")}
        (tmp_path / "spool").mkdir(exist_ok=True)
        lines = ["import os, sys", f"os.environ.update({ours | variables})"]
        lines += [f"sys.path.append({str(Path(__file__).parents[1])!r})"]
        lines += [
            "os.environ.pop('PYTEST_CURRENT_TEST', None)",
            "from tests.watched import plain_llm",
        ]
        (script := tmp_path / "program.py").write_text("\n".join([*lines, f"plain_llm.{call}"]))
        done = run_script(engine_for(NEWEST, backend, fault), script, model)
        results = [line for line in done.output.splitlines() if line.startswith('{"status"')]
        assert results and (fault or done.status == 0), done.output
        result = json.loads(results[0])
        return result | result["status"]

    return run


@pytest.mark.parametrize(
    ("backend", "model", "call", "checks"),
    [
        ("sim", "gemma3", "serve(600)", watch.FULL),
        ("sim", "llama", f"serve(600, {_WIDE})", watch.SAMPLED),
        ("sim", "llama", "serve(600, kv_offloading_size=0.001)", watch.SAMPLED),
        ("cpu", "nemotron-h", "serve(16)", watch.FULL),
    ],
)
def test_a_sound_engine_gives_no_finding(watched, backend, model, call, checks):
    result = watched(call, backend, model, **{watch.CHECKS_VARIABLE: checks})
    assert (result["sightings"], result["lost"]) == ([], {})
    assert result["transitions"] > result["reached"]["requests"] > 16
    assert ("state-provenance" in result["skipped"]) == (checks == watch.SAMPLED)


def test_a_request_that_waits_for_its_client_or_an_operator_is_no_finding(watched):
    result = watched("converse()", model="llama")
    assert (result["sightings"], result["lost"], result["live"]) == ([], {}, 0)
    assert result["reached"]["ended: abort"] == 1


def test_neither_watching_nor_a_folder_that_cannot_be_written_changes_an_answer(watched, tmp_path):
    plain = watched("serve(60)", **{watch.FOLDER_VARIABLE: ""})
    cut_off = watched("serve(60)", **{watch.SPOOL_VARIABLE: str(tmp_path / "gone")})
    assert plain["answers"] == cut_off["answers"] == watched("serve(60)")["answers"] != []
    assert (plain["transitions"], set(cut_off["lost"])) == (
        0,
        {"its folder", "the flight recorder"},
    )
    assert cut_off["transitions"] > 60


@pytest.mark.parametrize(
    ("fault", "backend"),
    [
        ("abort-keeps-blocks", "sim"),
        ("abort-not-reported", "sim"),
        ("finished-ids-never-cleared", "sim"),
        ("free-called-twice", "sim"),
        ("one-token-too-few", "sim"),
        ("unknown-abort-raises", "sim"),
        # It shows only once many later requests have ended.
        ("front-end-keeps-ids", "sim"),
        ("row-never-returned", "cpu"),
    ],
)
def test_a_planted_fault_is_named(watched, fault, backend):
    first, *_ = watched(f"serve({2 * REMEMBERED})", backend, fault=fault)["sightings"]
    assert first["signature"][0] in invariants_of(fault)


@pytest.mark.parametrize(
    ("fault", "checks"),
    [("abort-keeps-blocks", watch.SAMPLED), ("salt-left-out-of-hash", watch.FULL)],
)
def test_a_fault_shows_in_a_large_engine(watched, fault, checks):
    variables = {watch.CHECKS_VARIABLE: checks}
    result = watched(f"serve(300, {_WIDE})", model="llama", fault=fault, **variables)
    assert result["sightings"][0]["signature"][0] in invariants_of(fault)


@pytest.mark.parametrize(("fault", "found"), [("", []), ("preempted-never-requeued", ["progress"])])
def test_a_stall_is_named(watched, fault, found):
    result = watched("crowd()", model="llama", fault=fault)
    assert result["reached"]["preemption"]
    assert [each["signature"][0] for each in result["sightings"]] == found


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("LLMEngine.get_tokenizer", []),
        ("OutputProcessor._trim_surplus_tokens", ["the scheduler's probe"]),
    ],
)
def test_a_lost_name_costs_only_the_probe_that_needs_it(watched, name, lost):
    result = watched(f"serve_without({name!r})")
    assert (list(result["lost"]), result["sightings"]) == (lost, [])
    assert result["answers"] and all(name in why for why in result["lost"].values())


def test_a_deferred_free_that_never_runs_is_named(watched):
    call = "crowd(kv_offloading_size=0.001, async_scheduling=True, num_gpu_blocks_override=200)"
    (found, *_) = watched(call, model="llama", fault="deferred-frees-never-run")["sightings"]
    assert found["signature"] == ["slot-count", "leaked", "cache blocks, a deferred free never ran"]


@pytest.mark.parametrize(
    ("fault", "found"),
    [("", []), ("worker-keeps-evicted-image", ["encoder tokens, kept by the worker"])],
)
def test_what_the_worker_is_never_told_to_drop_is_named(watched, fault, found):
    result = watched("look_at_images()", model="qwen3.5", fault=fault)
    assert ([each["signature"][2] for each in result["sightings"]], result["lost"]) == (found, {})


def test_a_cache_that_is_set_up_as_none_that_we_know_is_a_named_skip(watched):
    result = watched("serve_with_a_longer_window()", model="gemma3")
    assert (result["sightings"], result["lost"]) == ([], {})
    assert "extra_retained_tokens" in result["skipped"]["bounded-hold"]


def test_a_real_bug_shows_with_its_fixtures_signature(watched):
    expect = shipped_fixtures()["parallel-sampling-abort-keeps-parent"].expect
    (found,) = watched(f"serve({2 * REMEMBERED}, aborted_children=2)")["sightings"]
    assert found["signature"] == [expect.invariant, expect.kind, expect.cause]


def test_memory_and_disk_are_flat_over_ten_thousand_requests(watched):
    result = watched(f"serve_for_long(20, {2 * REMEMBERED})")
    assert (result["sightings"], result["lost"], result["watchers"]) == ([], {}, 3)
    early, late = result["sizes"][2:12], result["sizes"][-8:]
    # Keeping as little as each request's ID would be twice this.
    assert max(late) - max(early) < 32 * 8 * 2 * REMEMBERED, result["sizes"]
    assert max(result["files"]) < 1.1 * 2**20
