"""The shadow memory, played on scripted executions. Blocks hold four tokens."""

import pytest

from conformance.check.block_contents import Clash
from conformance.check.shadow_memory import Shadow
from conformance.check.transfers import transfers_of
from conformance.observation.events import (
    Deciding,
    Executed,
    Moment,
    Moved,
    Preempted,
    Published,
    Work,
)
from conformance.observation.profile import Checkpoints, Group, Profile

TEXT, OTHER = tuple(range(100, 120)), tuple(range(200, 220))


class Worker:
    """With one cache group."""

    def __init__(self, kind, details=None, **more):
        groups = (Group(kind, 4, details),)
        profile = Profile(4, 64, 4, 64, 64, 32, 4, groups, frozenset(), "pending", **more)
        self.shadow = Shadow(profile, transfers_of(profile))

    def run(self, *work, sampled=None, before=(), after=(), finished=(), **blocks):
        """Who read which block amiss."""
        for event in (Deciding(), *before, Executed(finished, work, **blocks), *after):
            self.shadow.note(event)
        self.bad, self.clashes = self.shadow.play(sampled or {})
        return [(bad.name, bad.block) for bad in self.bad]


def new(name, tokens, blocks, start=0, end=None):
    return Work(name, start, (end or len(tokens)) - start, (blocks,), tokens)


def more(name, start, length=1, blocks=(), drafts=0):
    return Work(name, start, length, (blocks,), drafts=drafts)


@pytest.fixture
def attention():
    """Blocks 1 and 2 hold the first eight tokens of TEXT, and a is about to decode."""
    worker = Worker("attention")
    assert worker.run(new("a", TEXT[:8], (1, 2)), sampled={"a": TEXT[8:9]}) == []
    return worker


def test_a_hit_on_the_same_prefix_is_sound_after_its_writer_has_gone(attention):
    assert attention.run(new("b", TEXT[:10], (1, 2, 3), start=8), finished=("a",)) == []


def test_a_hit_on_other_tokens_is_a_bad_read(attention):
    assert attention.run(new("b", TEXT[:7] + OTHER[:3], (1, 2, 3), start=8)) == [("b", 2)]
    assert (attention.bad[0].length, attention.bad[0].on_admission) == (8, True)


def test_the_same_tokens_after_another_beginning_are_not_the_same(attention):
    mixed = OTHER[:4] + TEXT[4:10]
    attention.run(new("b", OTHER[:4], (5,)))
    assert attention.run(new("c", mixed, (5, 2, 3), start=8)) == [("c", 2)]


@pytest.mark.parametrize(("blocks", "bad"), [((1, 7, 3), 7), ((2, 1, 3), 2), ((0, 2, 3), 0)])
def test_an_unwritten_a_misplaced_and_the_null_block_hold_nothing(attention, blocks, bad):
    assert attention.run(new("b", TEXT[:10], blocks, start=8)) == [("b", bad)]


@pytest.mark.parametrize(
    "harm",
    [{"zeroed": (1,)}, {"copies": ((9, 1),)}, {"work": new("b", OTHER[:2], (1,))}],
    ids=["zeroed", "copied over", "written by another"],
)
def test_a_block_that_was_found_right_is_read_again_once_it_changes(attention, harm):
    assert attention.run(more("a", 8, blocks=(3,)), sampled={"a": (7,)}) == []
    blocks = {name: value for name, value in harm.items() if name != "work"}
    assert attention.run(*[harm["work"]] if "work" in harm else [], **blocks) == []
    assert attention.run(more("a", 9), sampled={"a": (7,)}) == [("a", 1)]
    assert not attention.bad[0].on_admission


def test_a_block_that_has_not_changed_is_not_read_again(monkeypatch):
    worker, tokens = Worker("attention"), tuple(range(400))
    worker.run(new("a", tokens, tuple(range(1, 102))), sampled={"a": (7,)})
    memory, read = worker.shadow._memory, []
    has = memory.has
    monkeypatch.setattr(memory, "has", lambda block, *rest: read.append(block) or has(block, *rest))
    assert (worker.run(more("a", 400), sampled={"a": (7,)}), read) == ([], [101])


def test_a_hit_may_end_inside_a_copy_of_a_block(attention):
    branch = new("b", TEXT[:6] + OTHER[:1], (1, 5), start=6)
    assert attention.run(branch, copies=((2, 5),)) == []
    assert attention.run(more("a", 8, blocks=(3,)), sampled={"a": (7,)}) == []


def test_writing_into_a_shared_block_spoils_it_for_its_owner(attention):
    assert attention.run(new("b", TEXT[:6] + OTHER[:1], (1, 2), start=6)) == []
    assert attention.run(more("a", 8, blocks=(3,)), sampled={"a": (7,)}) == [("a", 2)]


def test_every_source_of_a_steps_copies_is_read_before_any_is_written(attention):
    chain = ((2, 5), (5, 6))
    assert attention.run(new("b", TEXT[:9], (1, 6, 7), start=8), copies=chain) == [("b", 6)]


@pytest.mark.parametrize(("kind", "bad"), [("attention", []), ("moving state", [("b", 1)])])
def test_only_attention_may_read_what_is_written_in_the_same_step(kind, bad):
    both = new("a", TEXT[:4], (1,)), new("b", TEXT[:6], (1, 2), start=4)
    assert Worker(kind).run(*both) == bad


@pytest.mark.parametrize("kind", ["attention", "fixed state", "moving state"])
def test_two_writers_of_one_block_clash(kind):
    (worker := Worker(kind)).run(new("a", TEXT[:2], (1,)), new("b", TEXT[:2], (1,)))
    assert worker.clashes == [Clash(1, ("a", "b"))]
    worker.run(more("a", 2), sampled={"a": (7,)})
    assert worker.clashes == []


@pytest.mark.parametrize(("start", "bad"), [(6, []), (5, [("a", 1)]), (7, [("a", 1)])])
def test_a_state_is_for_exactly_one_length(start, bad):
    (worker := Worker("fixed state")).run(new("a", TEXT[:10], (1,), end=6))
    assert worker.run(more("a", start, 2)) == bad


def test_a_state_that_moves_on_leaves_its_last_block_for_the_cache():
    (worker := Worker("moving state")).run(new("a", TEXT[:10], (0, 1), end=8))
    assert worker.run(more("a", 8, 2, blocks=(2,))) == []
    assert worker.run(new("b", TEXT[:9], (0, 1, 3), start=8)) == []
    # Block 2 has the state after ten tokens, and no other.
    assert worker.run(new("c", TEXT[:11], (0, 0, 2), start=9)) == [("c", 2)]


@pytest.mark.parametrize(("rule", "bad"), [(Checkpoints(4, 4, 4), []), (None, [("b", 1)])])
def test_a_prefill_leaves_a_state_on_its_way_only_where_it_can_checkpoint(rule, bad):
    (worker := Worker("moving state", rule)).run(new("a", TEXT[:10], (0, 1, 2)))
    assert worker.run(new("b", TEXT[:9], (0, 1, 3), start=8)) == bad


@pytest.mark.parametrize(("accepted", "bad"), [(2, []), (0, [("b", 2)])])
def test_a_draft_that_was_not_accepted_leaves_nothing(accepted, bad):
    worker = Worker("attention", lookahead=2)
    worker.run(new("a", TEXT[:5], (1, 2)), sampled={"a": TEXT[5:6]})
    worker.run(more("a", 5, 3, drafts=2), sampled={"a": TEXT[6 : 7 + accepted]})
    assert worker.run(new("b", TEXT[:9], (1, 2, 3), start=8)) == bad


@pytest.mark.parametrize("accepted", [0, 1, 2])
def test_a_request_goes_on_from_the_state_of_its_last_accepted_draft(accepted):
    def goes_on(zeroed):
        worker = Worker("fixed state", lookahead=2)
        worker.run(new("a", TEXT[:5], (1, 2, 3)), sampled={"a": TEXT[5:6]})
        worker.run(more("a", 5, 3, drafts=2), sampled={"a": TEXT[6 : 7 + accepted]})
        return worker.run(more("a", 8), sampled={"a": (7,)}, zeroed=(zeroed,)) == []

    assert [block for block in (1, 2, 3) if not goes_on(block)] == [1 + accepted]


def test_a_bad_read_says_who_published_the_block_and_what_became_of_them():
    worker, preempted = Worker("attention"), Preempted("a")
    worker.run(before=(Published("a", (1,), "schedule"), preempted))
    assert worker.run(new("b", TEXT[:5], (1, 2), start=4)) == [("b", 1)]
    assert worker.bad[0].publication[:4] == ("a", "schedule", 1, [preempted])


def test_an_execution_waits_for_its_own_tokens():
    worker = Worker("fixed state")
    for work in (new("a", TEXT[:4], (1,)), more("a", 4), more("a", 4)):
        worker.shadow.note(Executed((), (work,)))
    assert [len(worker.shadow.play({"a": (7,)})[0]) for _ in range(3)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("stored_at", "place", "suspect"),
    [
        (Moment.FIRST, 70, None),
        (Moment.FIRST, 71, "loaded, and never stored"),
        (Moment.AFTER_ZEROING, 70, "a block is written before the wait for its store"),
    ],
)
def test_content_goes_to_host_memory_and_back(stored_at, place, suspect):
    worker = Worker("attention", connector="offloading")
    worker.run(new("a", TEXT[:4], (1,)))
    worker.run(zeroed=(1,), after=[Moved(True, ((1, 70),), stored_at, 1)])
    load = Moved(False, ((5, place),), Moment.FIRST, 1)
    worker.run(new("b", TEXT[:5], (5, 6), start=4), after=[load])
    assert [bad.suspect for bad in worker.bad] == ([suspect] if suspect else [])


@pytest.mark.parametrize(
    ("kind", "taken", "bad"),
    [
        ("sliding window", 1, []),
        ("sliding window", 2, [("a", 2)]),
        ("chunked local", 2, []),
        ("chunked local", 3, [("a", 3)]),
    ],
)
def test_local_attention_misses_only_a_block_that_it_still_reads(kind, taken, bad):
    worker = Worker(kind, 8)
    assert worker.run(new("a", TEXT[:12], (1, 2, 3)), sampled={"a": TEXT[12:13]}) == []
    assert worker.run(new("b", OTHER[:4], (taken,))) == []
    assert worker.run(more("a", 12, blocks=(4,))) == bad
