"""A run passes only if each feature of its engines was seen to have its effect."""

from dataclasses import replace
from math import inf

import pytest

from conformance.findings.results import Result
from conformance.observation.profile import SCRIPTED_CONNECTOR
from conformance.process.supervisor.supervised import Target
from conformance.run.replay import start_for
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.model import NIXL, NIXL_PUSH, SIMPLE_OFFLOADER, Trace
from conformance.trace.ops import Add, Finish
from conformance.trace.write import dumps
from conformance.triage.baseline import Baseline
from conformance.triage.known import Known
from conformance.triage.proofs import Proofs
from tests.harness import BEFORE_NEWEST, NEWEST, as_json, nightly, python_of

SIZES = {"block_size": 8, "max_model_len": 64, "max_num_seqs": 2, "enable_prefix_caching": True}
PUSH = {"kv_transfer_config": {"kv_connector": NIXL_PUSH}}
SIMPLE = {
    "kv_connector": SIMPLE_OFFLOADER,
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 2**20},
}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
FEATURES = {
    "prefix caching": ("nemotron-h", {}),
    "sessions": ("llama", {}),
    "offloading": ("llama", {"kv_offloading_size": 2**-10}),
    "failing copies": ("llama", {"kv_offloading_size": 2**-10}),
    "simple offloading": ("llama", {"kv_transfer_config": SIMPLE}),
    "the scripted connector": (
        "llama",
        {"kv_transfer_config": {"kv_connector": SCRIPTED_CONNECTOR}},
    ),
    "NIXL pull": ("llama", {"kv_transfer_config": {"kv_connector": NIXL}}),
    "NIXL push": ("llama", PUSH),
    "speculation": ("llama", {"speculative_config": DRAFTS}),
    "the encoder cache": ("qwen3.5", {}),
}
# As when a release wants something new from the proxy: no error, and no copy.
_WANTS_ANOTHER_KEY = """
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import utils
from conformance.patching.edits import Changes, Edit

Changes().apply([Edit(f"{utils.__name__[5:]}:get_transfer_id", '"transfer_id"', '"dispatch"')])
"""


def proof_of(engine, model, settings, baseline=None):
    start_for(engine, Trace((), SIZES | settings, model))
    result = Result(engine.build.version, engine.build.backend, model)
    Proofs(engine, Known(), baseline).prove(result)
    return result


@pytest.fixture
def never_pushes(engine_for, tmp_path):
    (patch := tmp_path / "another_key.py").write_text(_WANTS_ANOTHER_KEY)
    engine = engine_for(NEWEST, "sim")
    engine.patch(str(patch))
    yield engine
    engine.discard()


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("version", [NEWEST, *map(nightly, BEFORE_NEWEST)])
def test_each_feature_has_its_effect(engine_for, version, feature):
    result = proof_of(engine_for(version, "sim"), *FEATURES[feature])
    assert (feature in result.proven, result.unproven) == (True, {})


def test_a_real_model_has_drafts_and_answers_that_are_compared(engine_for):
    result = proof_of(engine_for(NEWEST, "cpu"), *FEATURES["speculation"])
    assert {"speculation", "output comparison"} <= set(result.proven)


def test_an_engine_too_small_for_an_effect_is_tried_again_with_room(engine_for):
    result = proof_of(engine_for(NEWEST, "sim"), "llama", {"max_model_len": 6})
    assert ("prefix caching" in result.proven, result.unproven) == (True, {})


def test_a_search_that_copies_nothing_is_incomplete_and_says_which(never_pushes):
    plan = Plan("llama", inf, 1, PUSH, "sync", transitions=1)
    result = Search(never_pushes, plan).run()
    assert list(result.unproven) == ["NIXL push"]
    assert "a hand-over should copy" in result.unproven["NIXL push"]


def test_a_replay_that_copies_nothing_is_exit_3(never_pushes, command_here, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CONFORMANCE_PATCH", never_pushes.target.patch)
    trace = Trace((Add("a", 9, 2), Finish("a")), SIZES, "llama")
    (tmp_path / "plain.toml").write_text(dumps(trace))
    (tmp_path / "push.toml").write_text(dumps(replace(trace, engine=SIZES | PUSH)))
    flags = f"--vllm={NEWEST}", "--backend=sim", "--json"
    status, result = as_json(command_here("replay", "plain.toml", "push.toml", *flags))
    assert (status, result["verdict"]) == (3, "incomplete")
    assert [list(each["unproven"]) for each in result["replays"]] == [[], ["NIXL push"]]


def test_an_effect_that_only_the_baseline_has_is_a_finding(never_pushes):
    with Baseline(Target("sim", python_of(NEWEST)), never_pushes) as baseline:
        result = proof_of(never_pushes, "llama", PUSH, baseline)
    (found,) = result.findings
    assert (found.signature, found.status) == (("progress", "no-effect", "NIXL push"), "introduced")
    assert found.is_new and not result.unproven
