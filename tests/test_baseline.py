"""What is pre-existing takes a replay of that very trace on the baseline."""

from dataclasses import replace
from math import inf

import pytest

from conformance.bugs.records import fixes
from conformance.errors import SettingsRefused
from conformance.patching.edits import Edit
from conformance.run.replay import replay
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Add, ResetPrefixCache, Step
from conformance.triage.known import known_for
from conformance.triage.replays import compare, judge, of_refusal
from tests.changed import PARENT, aborted, baseline_of, change, parent_fixed_for
from tests.harness import NEWEST

KNOWN = known_for(NEWEST)
_PRIORITY = {"scheduling_policy": "priority"}
_REFUSES_PRIORITY = Edit(
    "v1.core.sched.scheduler:Scheduler.__init__",
    "self.vllm_config = vllm_config",
    "self.vllm_config = vllm_config\n"
    "        if vllm_config.scheduler_config.policy == 'priority':\n"
    "            raise ValueError('No priorities here')",
)
_REFUSED = ("no-crash", "refused", "No priorities here")


@pytest.fixture
def builds(engine_for):
    engine = engine_for(NEWEST, "sim")
    return engine, baseline_of(engine)


@pytest.fixture
def worse_for_three(builds, tmp_path):
    """Both have a known bug, but on the baseline it spares a request with three children."""
    with builds[1].engine() as other:
        change(other, tmp_path, parent_fixed_for(children=3))
    return builds


def _searched(builds, *earlier, pinned=None, on_progress=lambda _: None):
    engine, baseline = builds
    plan = Plan("llama", inf, 1, pinned or {}, "sync", KNOWN, 3, earlier=earlier, transitions=0)
    return Search(engine, plan, on_progress, baseline).run().findings


def test_a_fixture_on_the_baseline_does_not_stand_in_for_a_trace(worse_for_three):
    engine, baseline = worse_for_three
    verdicts = []
    for trace in (shipped_fixtures()[PARENT], aborted(children=3)):
        done = replay(engine, trace)
        judge(engine, done, KNOWN, done.result.findings)
        compare(baseline, done, "trace")
        (found,) = done.result.findings
        verdicts.append((found.status, found.known_as, done.fails(strict=False)))
    assert verdicts == [("pre-existing", PARENT, False), ("introduced", None, True)]


def test_an_old_sighting_hides_no_later_one_which_does_not_shrink_into_it(worse_for_three):
    (found,) = _searched(worse_for_three, aborted(children=2), aborted(children=3))
    assert (found.status, found.is_new) == ("introduced", True)
    assert found.evidence == f"The fix for {PARENT} cures it, but the baseline passes this trace."
    assert (found.trace.ops[0].n, len(found.trace.ops)) == (3, 2)


def test_a_known_bug_that_a_fix_uncovers_is_not_introduced(builds, tmp_path):
    """The baseline raises at the reset, and so never gets as far."""
    engine, baseline = builds
    ops = (Add("s", 1, 1, resumable=True), Step(2), ResetPrefixCache(force=True))
    trace = aborted(children=2)
    trace = replace(trace, ops=ops + trace.ops)
    change(engine, tmp_path, *fixes()["forced-reset-fails-on-session"].edits)
    done = replay(engine, trace)
    judge(engine, done, KNOWN, done.result.findings)
    compare(baseline, done, "trace")
    assert done.result.fixed == ["trace"]
    for (found,) in (done.result.findings, _searched(builds, trace)):
        assert (found.known_as, found.status) == (PARENT, None)


def test_an_old_bug_with_no_fix_is_pre_existing_and_never_new_meanwhile(builds, monkeypatch):
    monkeypatch.delitem(fixes(), PARENT)
    meanwhile = set()

    def look(search):
        meanwhile.update((f.is_new, f.is_unjudged) for f in search.result.findings)

    (found,) = _searched(builds, aborted(children=2), on_progress=look)
    assert (found.status, found.known_as) == ("pre-existing", None)
    assert meanwhile == {(False, True), (False, False)}


def _of_refused(builds, settings):
    engine, baseline = builds
    trace = Trace((), {"max_model_len": 32} | settings, "llama")
    with pytest.raises(SettingsRefused) as refusal:
        replay(engine, trace)
    return of_refusal(baseline, engine, trace, refusal.value)


def test_a_refusal_is_a_finding_only_if_the_baseline_accepts_the_settings(builds, tmp_path):
    change(builds[0], tmp_path, _REFUSES_PRIORITY)
    done = _of_refused(builds, _PRIORITY | {"enable_prefix_caching": True})
    (found,) = done.result.findings
    assert (found.signature, found.status, done.fails(False)) == (_REFUSED, "introduced", True)
    assert found.trace.engine == {"max_model_len": 32} | _PRIORITY
    with pytest.raises(SettingsRefused):
        _of_refused(builds, {"max_num_batched_tokens": 2, "max_num_seqs": 4})


@pytest.mark.parametrize("where", ["pinned", "an earlier trace", "drawn"])
def test_a_search_finds_a_refusal(builds, tmp_path, where):
    engine, baseline = builds
    change(engine, tmp_path, _REFUSES_PRIORITY)
    if where == "pinned":
        findings = _searched(builds, pinned=_PRIORITY)
    elif where == "drawn":

        def stop_at_it(search):
            search.is_over = any(finding.is_new for finding in search.result.findings)

        plan = Plan("llama", inf, 1, {"tensor_parallel_size": 1}, "sync", KNOWN, transitions=3000)
        findings = Search(engine, plan, stop_at_it, baseline).run().findings
    else:
        findings = _searched(builds, replace(aborted(children=1), engine=_PRIORITY))
    assert [(f.signature, f.status) for f in findings if f.is_new] == [(_REFUSED, "introduced")]
