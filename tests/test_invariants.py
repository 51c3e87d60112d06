"""The checks are pure, so their corners are tested on scripted observations."""

import pytest

from conformance.errors import BadInput
from conformance.observation.events import (
    Admitted,
    Called,
    Deciding,
    Ended,
    Executed,
    Failed,
    FreeCalled,
    IdsTaken,
    Observation,
    Output,
    Preempted,
    Work,
)
from conformance.observation.profile import Feature, Profile
from conformance.observation.snapshot import Pool, Snapshot
from conformance.run.record import Record
from conformance.run.run import Run
from conformance.trace.ops import Abort, Add, Step, as_call
from conformance.triage.known import known_for

PROFILE = Profile(4, 16, 2, 16, 16, 0, 2, (), frozenset({Feature.SAMPLING}), "pending")


def seen(*events, slots="", pending="", free=None):
    """`slots` and `pending` have a letter for each request."""
    holders = {name: (slot,) for slot, name in enumerate(slots)}
    free = tuple(range(len(slots), 2)) if free is None else free
    pool = Pool("slots", "table", 2, free, (holders,), on_worker=True, keeps_preempted=True)
    return Observation(events, Snapshot((pool,), tuple(pending)))


def ran(names, told=""):
    return Executed(tuple(told), tuple(Work(name, 0, 1) for name in names))


def add(name, **state):
    return Add(name, 1, 9), seen(Admitted(name), **state)


class Script:
    profile = PROFILE

    def __init__(self, observations):
        self._observations = iter(observations)

    def apply(self, op, tokens):
        events, snapshot, *_ = next(self._observations)
        return Observation((Called(as_call(op), tokens), *events), snapshot)


def play(*script):
    record, engine = Record(), Script(observation for _, observation in script)
    Run(engine, seen().snapshot, record.take, go_on=True).play(op for op, _ in script)
    return record


def roots(*script):
    return [s for s, sighting in play(*script).sightings.items() if not sighting.follows]


A_RUNS = (add("a"), (Step(), seen(Deciding(), ran("a"), slots="a")))
A_ABORTED = (*A_RUNS, (Abort("a"), seen(Ended("a", "abort"), slots="a", pending="a")))
B_WAITS = (*A_ABORTED, add("b", slots="a", pending="a"))


def test_an_id_may_stay_pending_through_a_step_that_does_not_reach_the_model():
    assert roots(*A_ABORTED, (Step(), seen(Deciding(), slots="a", pending="a"))) == []


def test_an_id_is_late_once_a_later_decision_has_reached_the_model():
    (found,) = roots(*B_WAITS, (Step(), seen(Deciding(), ran("b"), slots="ab", pending="a")))
    assert found.kind == "late"


def test_an_id_is_not_due_with_a_decision_made_before_the_ending():
    assert roots(*A_ABORTED, (Step(), seen(ran("a"), slots="a", pending="a"))) == []


def test_one_decision_is_one_delivery_and_two_are_two():
    first = (Step(), seen(Deciding(), ran("b", told="a"), slots="b"))
    assert roots(*B_WAITS, first, (Step(), seen(ran("b", told="a"), slots="b"))) == []
    assert [found.kind for found in roots(*B_WAITS, first, first)] == ["duplicate"]


def test_ids_lost_in_different_ways_have_different_signatures():
    idle = roots(*A_ABORTED, (Step(), seen(Deciding(), IdsTaken("step"), slots="a")))
    multi = roots(*A_ABORTED, (Step(), seen(IdsTaken("step"), ran("a"), slots="a")))
    never = roots(*A_RUNS, (Abort("a"), seen(Ended("a", "abort"), slots="a")))
    assert [found.cause for (found,) in (idle, multi, never)] == [
        "idle step: dropped by step",
        "multi-step: dropped by step",
        "abort: never put in pending",
    ]


def test_a_leak_is_put_down_to_the_lost_id_of_the_same_request_only():
    both_run = (add("a"), add("b"), (Step(), seen(Deciding(), ran("ab"), slots="ab")))
    lose_a = (Abort("a"), seen(Ended("a", "abort"), slots="ab"))
    assert [found.invariant for found in roots(*both_run, lose_a)] == ["finished-id-delivery"]
    end_b = (Abort("b"), seen(Ended("b", "abort"), slots="ab", pending="b"))
    keep_b = (Step(), seen(Deciding(), ran("", told="b"), slots="ab"))
    assert [found.kind for found in roots(*both_run, lose_a, end_b, keep_b)] == ["lost", "leaked"]


def test_a_request_that_the_worker_never_saw_is_owed_no_delivery():
    assert roots(add("a"), (Abort("a"), seen(Ended("a", "abort")))) == []


def test_a_delivery_is_for_the_earlier_use_of_an_id():
    again = add("a", slots="a", pending="a")
    assert roots(*A_ABORTED, again, (Step(), seen(Deciding(), ran("a", "a"), slots="a"))) == []


def test_a_preemption_and_then_an_ending_is_not_a_repeated_free():
    preempt = (Step(), seen(Deciding(), Preempted("a"), slots="a"))
    free = FreeCalled("a", 0, False, "abort")
    once = (Abort("a"), seen(free, Ended("a", "abort"), slots="a", pending="a"))
    twice = (Abort("a"), seen(free, free, Ended("a", "abort"), slots="a", pending="a"))
    assert roots(*A_RUNS, preempt, once) == []
    (sighting,) = play(*A_RUNS, preempt, twice).sightings.values()
    assert (sighting.violation.signature.kind, sighting.violation.severity) == (
        "repeated-call",
        "warning",
    )


def test_only_an_illegal_add_may_be_refused_and_it_must_change_nothing():
    refusal = Failed("exception", "ValueError", "validate", "no", "")
    assert roots((Add("a", 17, 1), seen(refusal))) == []
    assert [found.kind for found in roots((Add("a", 15, 1), seen(refusal)))] == ["exception"]
    changed = roots((Add("a", 17, 1), seen(refusal, pending="a")))
    assert [found.kind for found in changed] == ["refusal-changed-state"]


@pytest.mark.parametrize(
    ("request_", "length", "reason", "is_right"),
    [
        (Add("a", 1, 3), 3, "length", True),
        (Add("a", 1, 3), 2, "length", False),
        (Add("a", 1, 3), 3, None, False),
        (Add("a", 1, 3, stop_after=1), 1, "stop", True),
        (Add("a", 1, 3, stop_after=1), 1, "length", False),
        (Add("a", 14, 9), 2, "length", True),
        (Add("a", 14, 9), 4, "length", False),
    ],
)
def test_how_an_output_may_end(request_, length, reason, is_right):
    output = Output("a", 0, (9,) * length, reason, reason is not None)
    found = roots((request_, seen(Admitted("a"))), (Step(), seen(output)))
    assert [each.kind for each in found] == ([] if is_right else ["wrong-ending"])


def test_an_id_in_use_cannot_be_added_again():
    with pytest.raises(BadInput, match="added again before"):
        play(add("a"), add("a"))


@pytest.mark.parametrize(
    ("version", "may_have_it"),
    [
        *((v, True) for v in ("0.32.0", "0.34.0", "0.34.0+cu129", "0.34.1.dev12+g1a2b.d20261201")),
        *((v, True) for v in ("0.35.0rc1", "v0.34.0-12-g1a2b3c-dirty", "0.31.1rc1.dev3+g1a.cpu")),
        *((v, False) for v in ("0.31.0", "0.35.0", "0.35.1.dev5+gabc", "dev", "0.1.dev1+gabc")),
    ],
)
def test_a_build_may_have_the_bugs_of_the_releases_on_either_side(version, may_have_it):
    names = [name for each in known_for(version).candidates.values() for name in each]
    assert ("partial-hit-caches-stale-state" in names) == may_have_it  # 0.32.0 to 0.34.0
    assert "parallel-sampling-abort-keeps-parent" in names


def test_idle_steps_around_a_transfer_end_in_a_stall_and_not_in_a_livelock():
    idle = seen(Deciding())
    copying = idle._replace(snapshot=idle.snapshot._replace(is_transferring=True))
    steps = [(Step(), each) for each in (*[idle] * 4, copying, *[idle] * 11)]
    assert [found.kind for found in roots(add("a"), *steps)] == ["stalled"]


def test_computing_one_token_for_ever_is_a_livelock():
    assert [found.kind for found in roots(*A_RUNS, *[A_RUNS[1]] * 11)] == ["livelock"]
