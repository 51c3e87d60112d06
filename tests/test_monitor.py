"""The monitor on events alone, with no trace and no engine."""

from conformance.check.monitor import REMEMBERED, Monitor
from conformance.observation.calls import STEP, AbortRequests, AddRequest
from conformance.observation.events import Admitted, Called, Deciding, Ended, Output
from conformance.observation.facts import RequestFacts
from tests.test_invariants import PROFILE, ran, seen


def observe(monitor, call, *events, **state):
    found = monitor.observe(seen(Called(call), *events, **state))
    return [(each.signature.kind, *each.requests) for each in found]


def admit(monitor, name, **state):
    added = Called(AddRequest(RequestFacts(name, 1, 1)), (8,))
    return monitor.observe(seen(added, Admitted(name), **state))


def test_an_add_gives_the_facts_that_its_outputs_are_held_to():
    monitor = Monitor(PROFILE, seen().snapshot)
    assert admit(monitor, "a") == []
    two_tokens = Output("a", 0, (9, 9), "length", True)
    events = Deciding(), ran("a"), Ended("a", "length"), two_tokens
    assert observe(monitor, STEP, *events, slots="a", pending="a") == [("wrong-ending", "a")]


def test_each_abort_of_a_batch_must_end_its_request():
    monitor = Monitor(PROFILE, seen().snapshot)
    for name in "abc":
        admit(monitor, name)
    batch = AbortRequests(("a", "unknown", "b", "c"))
    found = observe(monitor, batch, Ended("a", "abort"), Ended("c", "abort"))
    assert found == [("abort-ignored", "b")]


def test_a_request_is_looked_for_in_the_tables_and_forgotten_unless_it_holds_something():
    monitor, asked, found = Monitor(PROFILE, seen().snapshot), set(), []

    def find_tables(names):
        asked.update(names)
        return {"a table": ("7",)} if "7" in names else {}

    for name in map(str, range(4 * REMEMBERED)):
        admit(monitor, name, slots="0")
        observe(monitor, AbortRequests((name,)), Ended(name, "abort"), slots="0")
        found += monitor.forget_settled(find_tables)
    assert [(each.signature.cause, each.requests) for each in found] == [("in a table", ("7",))]
    remembered = monitor.ledger.latest_request.keys()
    assert "0" in remembered and len(remembered) <= 2 * REMEMBERED + 1
    assert asked == set(map(str, range(4 * REMEMBERED))) - remembered
