"""The search finds planted faults, and obeys its seed."""

from math import inf

import pytest

from conformance.errors import SettingsRefused
from conformance.observation.profile import SCRIPTED_CONNECTOR
from conformance.run.replay import replay
from conformance.search.search import Plan
from tests.faults import catalog
from tests.harness import IN_PROCESS, NEWEST, Counted, hunt, known_on, nightly

MODEL, SEED, TRANSITIONS = "nemotron-h", 1, 200_000
_QUICK = ("abort-keeps-blocks",)


def _found(engine, model, invariant, **plan):
    quarry = {"it": lambda finding: finding.signature.invariant == invariant}
    plan = {**IN_PROCESS, "known": known_on(NEWEST), **plan}
    caught = hunt(engine, model, SEED, TRANSITIONS, quarry, **plan)
    assert caught, f"no new finding of {invariant} in {TRANSITIONS} transitions"
    assert _shows(engine, caught["it"])
    return caught["it"]


def _shows(engine, finding):
    findings = replay(engine, finding.trace).result.findings
    return finding.signature in [each.signature for each in findings]


@pytest.mark.parametrize("name", [n if n in _QUICK else nightly(n) for n in catalog.FAULTS])
def test_a_core_fault_is_found_named_and_shrunk(engine_for, name):
    fault = catalog.FAULTS[name]
    backend = "cpu" if fault.needs_runner else "sim"
    finding = _found(engine_for(NEWEST, backend, name), MODEL, fault.invariant)
    assert len(finding.trace.ops) <= 8
    unchanged = engine_for(NEWEST, backend)
    if fault.is_in_start_up:
        with pytest.raises(SettingsRefused, match="KV cache"):
            replay(unchanged, finding.trace)
    else:
        assert replay(unchanged, finding.trace).result.findings == []


def _with(**settings):
    return {"pinned": IN_PROCESS["pinned"] | settings}


_SCRIPTED = {"kv_connector": SCRIPTED_CONNECTOR, "kv_load_failure_policy": "recompute"}
# For each fault, the model and what the search is held to.
_OF_FEATURES = {
    **{n: ("gemma3" if "window" in n else "llama4", {}) for n in catalog.LOCAL_FAULTS},
    **dict.fromkeys(catalog.REQUEST_FAULTS, (MODEL, {})),
    **dict.fromkeys(catalog.ADAPTER_FAULTS, (MODEL, _with(enable_lora=True))),
    **dict.fromkeys(catalog.IMAGE_FAULTS, ("qwen3.5", {})),
    **dict.fromkeys(catalog.TEXT_FAULTS, (MODEL, _with(skip_tokenizer_init=False))),
    **dict.fromkeys(catalog.CONNECTOR_FAULTS, ("gemma3", _with(kv_transfer_config=_SCRIPTED))),
    **dict.fromkeys(catalog.COSTLY_FAULTS, ("llama", {})),
    **dict.fromkeys(catalog.STREAM_FAULTS, (MODEL, {"front": "async"})),
    **{name: (MODEL, shape) for name, (_, shape) in catalog.SERVER_FAULTS.items()},
}


@pytest.mark.nightly
@pytest.mark.parametrize("name", _OF_FEATURES)
def test_a_fault_in_a_feature_is_found(engine_for, name):
    (model, plan), invariant = _OF_FEATURES[name], catalog.NAMED_FAULTS[name].invariant
    engine = engine_for(NEWEST, "sim", name)
    finding = _found(engine, model, invariant, shrinks=False, **plan)
    if name in catalog.CONNECTOR_FAULTS:
        # The script decides when each transfer ends, so no replay may differ.
        assert all(_shows(engine, finding) for _ in range(10))
    assert not _shows(engine_for(NEWEST, "sim"), finding)


@pytest.mark.nightly
def test_a_hit_across_embeddings_is_found(engine_for):
    engine = engine_for(NEWEST, "sim", "embeds-left-out-of-hash")
    plan = _with(enable_prompt_embeds=True)
    finding = _found(engine, MODEL, "state-provenance", shrinks=False, **plan)
    assert finding.signature.cause.endswith("under another embedding")


@pytest.mark.nightly
@pytest.mark.parametrize(("model", "method"), [("qwen3-next", "mtp"), (MODEL, "eagle")])
def test_a_fault_that_takes_a_head_is_found(engine_for, model, method):
    engine = engine_for(NEWEST, "sim", "chunks-unaligned-with-a-drafter")
    finding = _found(engine, model, "state-provenance", shrinks=False)
    assert finding.trace.engine["speculative_config"]["method"] == method


@pytest.mark.parametrize(
    ("version", "backend", "model"), [(NEWEST, "sim", MODEL), nightly("0.7.3", "cpu", "jamba")]
)
def test_a_seed_decides_the_operations(engine_for, version, backend, model):
    def operations(seed):
        plan = Plan(model, inf, seed, known=known_on(version), transitions=1000)
        search = Counted(engine_for(version, backend), plan, inf)
        search.run()
        return search.operations

    first = operations(5)
    engine_for(version, backend).stop()
    assert operations(5) == first
    assert operations(6) != first
