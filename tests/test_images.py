"""Images: the encoder's cache, and the prefix cache's keys."""

import pytest

from conformance.check.encoder import EncoderCache, Missing
from conformance.errors import BadInput, Unsupported
from conformance.observation.events import Executed, Work
from conformance.observation.facts import Image
from conformance.trace.ops import Abort, Add, Finish, Prefix, Step
from conformance.trace.read import read_op
from tests.harness import NEWEST
from tests.test_requests import SETTINGS, result_of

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
    result = with_images(engine_for(NEWEST, backend), *ops, front=front)
    assert result.findings == []
    assert result.reached["prefix cache hit"] == 1


def test_the_model_sees_the_image(engine_for):
    """Or `output-isolation` could not tell one image's output from another's."""
    engine = engine_for(NEWEST, "cpu", "image-left-out-of-hash")
    found = with_images(engine, *one_after_another(CAT, DOG)).findings
    assert "output-isolation" in [finding.signature.invariant for finding in found]


def test_images_that_do_not_fit_the_cache_together_take_turns(engine_for):
    """vLLM's report 40707 has these two, and a stall."""
    ops = Add("a", 12, 1, images=(Image(1, 0, 5), Image(2, 6, 5))), Add("b", 9, 1, images=(CAT,))
    result = with_images(engine_for(NEWEST, "sim"), *ops, Step(), Abort("b"), encoder_cache_size=6)
    assert result.findings == []
    assert result.reached["ended: length"] == 2  # with the drain's own


def test_what_an_engine_cannot_take_is_named(engine_for):
    engine = engine_for(NEWEST, "sim")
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
