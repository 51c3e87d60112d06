"""Prompts that are embeddings, whole or in part."""

from pathlib import Path

import pytest

from conformance.errors import BadInput, Unsupported
from conformance.observation.facts import Embeds
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Finish, Prefix
from conformance.trace.read import read_op, read_trace
from conformance.trace.write import dumps
from tests.harness import NEWEST
from tests.test_requests import SETTINGS, result_of

EMBEDS = {"enable_prompt_embeds": True}


def in_turn(*embeds):
    for place, each in enumerate(embeds):
        yield Add(f"r{place}", 20, 2, prefix=Prefix("text", 20), embeds=(each,))
        yield Finish(f"r{place}")


@pytest.mark.parametrize(("backend", "front"), [("sim", "sync"), ("sim", "async"), ("cpu", "sync")])
@pytest.mark.parametrize(("at", "tokens", "how"), [(0, 20, "alone"), (2, 3, "among tokens")])
def test_only_equal_embeddings_share_a_prefix(engine_for, backend, front, at, tokens, how):
    ops = in_turn(*(Embeds(which, at, tokens) for which in (1, 2, 1)))
    engine = engine_for(NEWEST, backend)
    result = result_of(engine, *ops, front=front, model="llama", settings=SETTINGS | EMBEDS)
    assert result.findings == []
    assert (result.reached["prefix cache hit"], result.reached[f"add: embeddings {how}"]) == (1, 3)


def test_embeddings_are_refused_by_name_without_their_setting(engine_for):
    with pytest.raises(Unsupported, match="enable_prompt_embeds"):
        result_of(engine_for(NEWEST, "sim"), *in_turn(Embeds(1, 0, 20)))


def test_embeddings_are_written_and_read(tmp_path):
    trace = Trace(tuple(in_turn(Embeds(1, 2, 3))), {})
    (path := tmp_path / "trace.toml").write_text(dumps(trace))
    assert read_trace(path) == trace


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"prompt": 2}, "does not fit"),
        ({"resumable": True}, "cannot have embeds"),
        ({"images": [{"id": 1, "at": 0, "tokens": 1}]}, "images cannot have embeds"),
    ],
)
def test_embeddings_that_cannot_be_are_named(fields, error):
    add = {"op": "add", "id": "a", "prompt": 4, "max_tokens": 1}
    with pytest.raises(BadInput, match=error):
        read_op(add | {"embeds": [{"id": 1, "at": 1, "tokens": 2}]} | fields)


@pytest.mark.nightly
def test_what_was_left_in_an_unwritten_block_is_no_hit_under_another_key(engine_for):
    """It takes a retention interval, which 0.36.0 refuses for a Mamba model."""
    trace = read_trace(Path(__file__).with_name("cases") / "unwritten-block-has-other-embeds.toml")
    first, *_ = replay(engine_for("0.35.0", "sim"), trace).result.findings
    assert shipped_fixtures()["resume-from-unwritten-state"].expect.matches(first.signature)
