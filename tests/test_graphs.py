"""On `cpu`, a CUDA graph sees only what vLLM writes to its buffers."""

import pytest

from conformance.patching.edits import Edit
from conformance.run.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Step
from tests.harness import BEFORE_NEWEST, NEWEST, nightly

# Three requests take the graph for four, once the fourth has left its row.
OPS = Add("a", 5, 9), Add("b", 3, 9), Add("c", 7, 9), Add("d", 2, 2), Step(3)
SETTINGS = {"block_size": 4, "max_model_len": 32, "max_num_seqs": 4, "enforce_eager": False}
_MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}


@pytest.mark.parametrize("version", [NEWEST, *map(nightly, BEFORE_NEWEST)])
@pytest.mark.parametrize(
    ("model", "more"), [("nemotron-h", {}), ("qwen3-next", _MTP), ("deepseek-v3.2", {})]
)
def test_answers_are_those_of_an_eager_engine(engine_for, version, model, more):
    result = replay(engine_for(version, "cpu"), Trace(OPS, SETTINGS | more, model)).result
    assert result.findings == []
    assert result.reached["outputs compared with a plain engine's"]


def test_an_input_that_misses_the_graphs_buffer_is_a_finding(engine_for):
    engine = engine_for(NEWEST, "cpu")
    elsewhere = Edit(
        "v1.attention.backends.triton_attn:TritonAttentionMetadataBuilder.build",
        "= common_attn_metadata.seq_lens",
        "= common_attn_metadata.seq_lens.clone()",
    )
    with engine.throwaway():
        assert not engine.fix((elsewhere,))
        eager = replay(engine, Trace(OPS, SETTINGS | {"enforce_eager": True}, "llama")).result
        graphed = replay(engine, Trace(OPS, SETTINGS, "llama")).result
    assert eager.findings == []
    assert "setting-neutrality" in {each.signature.invariant for each in graphed.findings}
