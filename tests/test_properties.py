"""Seeded property tests of the trace's reader and writer, the shrinker, and `sim`'s tokens."""

from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from conformance.check.invariants import INVARIANTS
from conformance.check.violations import Signature, Violation
from conformance.errors import BadInput
from conformance.findings.results import Finding
from conformance.observation.calls import LINKS, PAUSE_MODES
from conformance.observation.facts import OUTPUT_KINDS
from conformance.observation.tokens import GrowingHash, MadeUpTokens
from conformance.process.supervisor.effort import Effort
from conformance.run.record import Sighting
from conformance.trace import ops, values
from conformance.trace.model import BACKENDS, FRONTS, PRESETS, Expect, Trace
from conformance.trace.read import read_trace
from conformance.trace.surface import CALLS
from conformance.trace.write import dumps
from conformance.triage import shrink, shrink_passes

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
texts = st.text(max_size=12).map(str.strip)
any_ids = texts.filter(bool).map(values.request_id).map(values.request_id)
few_ids = st.sampled_from(["x", "y", "z", "x0"])
sizes, flags = st.integers(1, 40), st.booleans()


def maybe(strategy):
    return st.none() | strategy


@st.composite
def adds(draw, ids):
    add = ops.Add(draw(ids), draw(sizes), draw(sizes), draw(maybe(st.integers(1, 3))))
    prefix = st.builds(ops.Prefix, ids, st.integers(0, add.prompt))
    add = replace(add, priority=draw(st.integers(-2, 2)), prefix=draw(maybe(prefix)))
    add = replace(add, salt=draw(st.integers(0, 2)), adapter=draw(st.integers(0, 2)))
    add = replace(add, remote=draw(st.integers(0, 9)), load=draw(st.sampled_from(ops.LOADS)))
    add = replace(add, bad_block=draw(maybe(sizes)), hash_ids=draw(st.sampled_from([(), (7,)])))
    add = replace(add, rank=draw(maybe(sizes)))
    if draw(flags):
        return replace(add, resumable=True, reads=draw(flags), stop_after=draw(maybe(sizes)))
    starts = draw(st.lists(st.integers(0, add.prompt // 3), max_size=2, unique=True))
    images = (ops.Image(draw(sizes), 3 * at, draw(st.integers(1, 3))) for at in sorted(starts))
    add = replace(add, images=tuple(images), grammar=draw(flags)).with_prompt(add.prompt)
    add = replace(add, stop_on=draw(st.sampled_from(ops.STOP_KINDS)))
    outputs = draw(st.sampled_from(OUTPUT_KINDS))
    return replace(add, n=draw(st.integers(1, 3)), reads=draw(flags), outputs=outputs)


def operations(ids):
    kinds = {
        "add": adds(ids),
        "step": st.builds(ops.Step, st.integers(1, 5), flags, maybe(sizes)),
        "abort": st.builds(ops.Abort, ids, flags, flags),
        "read": st.builds(ops.Read, ids),
        "release": st.builds(ops.Release, ids),
        "shut_down": st.just(ops.ShutDown()),
        "finish": st.builds(ops.Finish, ids),
        "append": st.builds(ops.Append, ids, sizes, maybe(sizes)),
        "end_input": st.builds(ops.EndInput, ids),
        "compile": st.builds(ops.Compile, ids, flags),
        "transfer": st.builds(ops.Transfer, ids, maybe(sizes), flags),
        "fail_copy": st.builds(ops.FailCopy, flags),
        "hand_over": st.builds(ops.HandOver, ids),
        "step_prefill": st.builds(ops.StepPrefill, st.integers(1, 5)),
        "abort_prefill": st.builds(ops.AbortPrefill, ids),
        "delay_messages": st.just(ops.DelayMessages()),
        "deliver_messages": st.builds(ops.DeliverMessages, flags),
        "deliver": st.builds(ops.Deliver, st.sampled_from(LINKS), sizes),
        "wait": st.builds(ops.Wait, sizes),
        "load_adapter": st.builds(ops.LoadAdapter, sizes),
        "remove_adapter": st.builds(ops.RemoveAdapter, sizes),
        "reset_prefix_cache": st.builds(ops.ResetPrefixCache, flags, flags),
        "pause": st.builds(ops.Pause, st.sampled_from(PAUSE_MODES)),
        "resume": st.just(ops.Resume()),
        "call": st.builds(ops.CallMethod, st.sampled_from(sorted(CALLS))),
    }
    assert kinds.keys() == ops.OPS.keys()
    return st.lists(st.one_of(*kinds.values()), max_size=10).map(tuple)


traces = st.builds(
    Trace,
    operations(any_ids),
    st.fixed_dictionaries(
        {},
        optional={
            "block_size": sizes,
            "async_scheduling": flags,
            "hf_overrides": st.dictionaries(texts, sizes | texts | st.lists(sizes), max_size=2),
        },
    ),
    maybe(st.sampled_from(PRESETS)),
    st.sampled_from(FRONTS),
    maybe(texts),
    maybe(texts),
    maybe(
        st.builds(
            Expect,
            st.sampled_from(INVARIANTS),
            maybe(texts.filter(bool)),
            vllm=st.lists(st.sampled_from([">=0.6.5", "==0.7.3,<1"]), max_size=2).map(tuple),
            backends=st.lists(st.sampled_from(BACKENDS), max_size=2).map(tuple),
        )
    ),
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("properties") / "trace.toml"

    def from_bytes(content):
        path.write_bytes(content)
        return read_trace(path)

    return from_bytes


@seeded
@given(traces, st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_what_is_written_is_read(read, trace, line_end, encoding):
    assert read(dumps(trace).replace("\n", line_end).encode(encoding)) == trace


@seeded
@given(traces, st.data())
def test_a_damaged_trace_is_bad_input_or_a_trace_that_can_be_written(read, trace, data):
    whole = dumps(trace).encode()
    start = data.draw(st.integers(0, len(whole)))
    scraps = st.binary(max_size=3) | st.sampled_from([b"-1", b"[]", b"{}", b"1e9", b"true", b'"'])
    damaged = whole[:start] + data.draw(scraps) + whole[start + data.draw(st.integers(0, 6)) :]
    found = None
    with suppress(BadInput):
        found = read(damaged)
    assert found is None or read(dumps(found).encode()).ops == found.ops


def expanded(operations):
    return [
        each
        for op in operations
        for each in ([replace(op, times=1)] * op.times if isinstance(op, ops.Step) else [op])
    ]


@seeded
@given(operations(few_ids))
def test_merging_keeps_the_transitions(operations):
    merged = shrink_passes.merged(operations)
    assert expanded(merged) == expanded(operations)
    assert shrink_passes.merged(merged) == merged


@settings(seeded, max_examples=20)
@given(operations(few_ids))
def test_every_simpler_variant_can_be_saved_and_is_no_longer(read, operations):
    for variant in (each for variants in shrink_passes.PASSES for each in variants(operations)):
        assert len(variant) <= len(operations)
        assert read(dumps(Trace(variant)).encode()).ops == variant


def test_a_negative_number_has_an_end_of_simpler_ones():
    lowly = (ops.Add("a", 1, 1, priority=-1),)
    assert (ops.Add("a", 1, 1),) in [
        each for variants in shrink_passes.PASSES for each in variants(lowly)
    ]


VIOLATION = Violation(Signature("slot-count", "leaked", "scripted"), "it leaked")


def shrunk(trace, shows, pinned=()):
    """The finding, where `shows(operations, settings)` stands for an engine's verdict."""
    engine = SimpleNamespace(effort=Effort())

    class Verdict:
        def __init__(self, *_, **__):
            self.sightings, self.rows = {}, []

        def play(self, operations, until):
            for end in range(len(operations) + 1):
                if shows(operations[:end], engine.trace.engine):
                    self.sightings[until] = Sighting(VIOLATION, ops=operations[:end])
                    return

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shrink, "RemoteRun", Verdict)
        patch.setattr(shrink, "start_for", lambda _, trace: setattr(engine, "trace", trace))
        shrink.shrink(engine, finding := Finding(VIOLATION, trace), pinned, 600)
    return finding


def aborts_a_long_request(operations, least):
    long = set()
    for op in operations:
        if isinstance(op, ops.Add) and op.prompt >= least:
            long.add(op.id)
        elif isinstance(op, ops.Abort) and op.id in long:
            return True
    return False


@seeded
@given(*[operations(few_ids)] * 3, adds(few_ids), sizes)
def test_shrinking_leaves_just_what_the_failure_needs(before, between, after, add, least):
    least = min(least, add.prompt)
    trace = Trace((*before, add, *between, ops.Abort(add.id, True), *after))
    first, last = shrunk(trace, lambda played, _: aborts_a_long_request(played, least)).trace.ops
    assert first.id in ("a", "a0")
    assert (first, last) == (ops.Add(first.id, least, 1), ops.Abort(first.id))


@seeded
@given(operations(few_ids), st.integers(2, 5))
def test_shrinking_ends_on_a_trace_that_shows_it_whatever_decides(operations, modulus):
    def shows(played, _):
        return len(dumps(Trace(shrink_passes.merged(played)))) % modulus == 1

    assume(shows(operations, {}))
    finding = shrunk(Trace(operations), shows)
    assert shows(finding.trace.ops, {}) and not finding.confirmation
    assert len(finding.trace.ops) <= len(operations)


SWITCHES = ("async_scheduling", "enforce_eager", "disable_cascade_attn")


@seeded
@given(*[st.sets(st.sampled_from(SWITCHES))] * 2)
def test_only_settings_that_are_needed_or_pinned_stay(needed, pinned):
    trace = Trace((ops.Step(),), dict.fromkeys(SWITCHES, True), front="async")
    found = shrunk(trace, lambda _, engine: all(map(engine.get, needed)), pinned).trace
    assert {name for name, is_on in found.engine.items() if is_on} == needed | pinned
    assert found.front == "sync"


def test_a_finding_that_does_not_show_again_keeps_its_trace():
    finding = shrunk(trace := Trace((ops.Step(), ops.Step())), lambda *_: False)
    assert (finding.trace, finding.confirmation) == (trace, shrink.NOT_AGAIN)


@seeded
@given(st.lists(st.integers()), st.lists(st.integers()))
def test_a_hash_that_grows_is_the_hash_of_the_whole(first, then):
    growing = GrowingHash(first)
    for number in then:
        growing.add(number)
    assert growing.value() == hash((*first, *then))


def test_the_tokens_that_sim_makes_up_never_change():
    source, tokens = MadeUpTokens(0, (8, 9, 10)), []
    for _ in range(5):
        source.add(token := source.following())
        tokens.append(token)
    assert tokens == [203, 220, 113, 106, 203]
