"""Images: the encoder's cache, and the prefix cache's keys."""

import pytest

from conformance.engines import Unsupported
from conformance.model.encoder import EncoderCache, Missing
from conformance.observation.events import Executed, Work
from conformance.search.search import Plan
from conformance.trace.errors import BadInput
from conformance.trace.ops import Abort, Add, Finish, Image, Prefix, Step
from conformance.trace.read import read_op
from tests.faults.catalog import IMAGE_FAULTS
from tests.harness import IN_PROCESS, Counted, hunt, known_on
from tests.test_requests import SETTINGS, VERSION, kinds, result_of

MODEL = "qwen3.5"
CAT, DOG = Image(1, 1, 5), Image(2, 1, 5)


def with_images(engine, *ops, front="sync", **settings):
    return result_of(engine, *ops, front=front, model=MODEL, settings=SETTINGS | settings)


def one_after_another(*images):
    for place, image in enumerate(images):
        yield Add(f"r{place}", 20, 2, prefix=Prefix("text", 20), images=(image,))
        yield Finish(f"r{place}")


@pytest.mark.parametrize(("backend", "front"), [("sim", "async"), ("cpu", "sync")])
def test_only_requests_with_the_same_image_share_a_prefix(engine_for, backend, front):
    ops = one_after_another(CAT, DOG, CAT)
    result = with_images(engine_for(VERSION, backend), *ops, front=front)
    assert result.findings == []
    assert result.reached["prefix cache hit"] == 1


def test_a_hit_across_images_is_named_as_such(engine_for):
    engine = engine_for(VERSION, "sim", "image-left-out-of-hash")
    first, *_ = with_images(engine, *one_after_another(CAT, DOG)).findings
    assert first.signature.cause.endswith("cached under another image")


def test_the_model_sees_the_image(engine_for):
    """Or `output-isolation` could not tell one image's output from another's."""
    engine = engine_for(VERSION, "cpu", "image-left-out-of-hash")
    found = with_images(engine, *one_after_another(CAT, DOG)).findings
    assert "output-isolation" in [finding.signature.invariant for finding in found]


def test_images_that_do_not_fit_the_cache_together_take_turns(engine_for):
    """vLLM's report 40707 has these two, and a stall."""
    ops = Add("a", 12, 1, images=(Image(1, 0, 5), Image(2, 6, 5))), Add("b", 9, 1, images=(CAT,))
    result = with_images(engine_for(VERSION, "sim"), *ops, Step(), Abort("b"), encoder_cache_size=6)
    assert result.findings == []
    assert result.reached["ended: length"] == 2  # with the drain's own


@pytest.mark.parametrize("change", ["", "encoder-budget-ignored"])
def test_a_step_encodes_no_more_than_its_budget(engine_for, change):
    add = Add("a", 40, 1, images=(Image(1, 0, 10), Image(2, 10, 10)))
    result = with_images(engine_for(VERSION, "sim", change), add, encoder_cache_size=32)
    assert kinds(result) == ["impossible-batch"] * bool(change)


@pytest.mark.parametrize("name", IMAGE_FAULTS)
def test_a_planted_fault_is_found(engine_for, name):
    quarry = {name: lambda found: found.signature.invariant == IMAGE_FAULTS[name].invariant}
    engine, known = engine_for(VERSION, "sim", name), known_on(VERSION)
    assert name in hunt(engine, MODEL, 1, 180, quarry, known=known, shrinks=False, **IN_PROCESS)


def test_a_search_of_stock_vllm_reaches_images_and_finds_nothing_new(engine_for):
    plan = Plan(MODEL, 3600, 1, known=known_on(VERSION), shrink_seconds=1, **IN_PROCESS)
    result = Counted(engine_for(VERSION, "sim"), plan, 40).run()
    assert [finding.signature for finding in result.findings if finding.is_new] == []
    assert result.reached["encoder cache hit"]
    assert result.reached["add: a prefix with another image"]


def test_what_an_engine_cannot_take_is_named(engine_for):
    engine = engine_for(VERSION, "sim")
    with pytest.raises(Unsupported, match="images"):
        result_of(engine, Add("a", 9, 1, images=(CAT,)))
    with pytest.raises(Unsupported, match="image of over 16 tokens"):
        with_images(engine, Add("a", 30, 1, images=(Image(1, 0, 17),)))


def test_the_worker_drops_outputs_before_it_encodes():
    cache, whole = EncoderCache(), (Work("a", 0, 9),)
    cache.admit("a", ("key",), (CAT,))
    assert cache.play(Executed((), whole)).missing == [Missing("a", CAT, False)]
    again = Executed((), whole, dropped_images=("key",), encoded=(("a", 0),))
    assert cache.play(again) == ([], 5, 5, False)
    assert cache.play(Executed((), (Work("a", 6, 3),), dropped_images=("key",))).missing == []
    assert cache.play(Executed((), (Work("a", 5, 1),))).missing == [Missing("a", CAT, True)]


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"images": [{"id": 1, "at": 2, "tokens": 8}]}, "does not fit"),
        ({"images": [{"id": 1, "at": at, "tokens": 3} for at in (2, 0)]}, "overlaps"),
        ({"images": [{"id": 1, "at": 0}]}, "'tokens' is missing"),
        ({"images": [{"id": 1, "at": 0, "tokens": 1}], "resumable": True}, "cannot have images"),
    ],
)
def test_a_bad_image_is_named(fields, error):
    with pytest.raises(BadInput, match=error):
        read_op({"op": "add", "id": "a", "prompt": 9, "max_tokens": 1, **fields})
