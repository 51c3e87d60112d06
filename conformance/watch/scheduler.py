"""Watch one scheduler. Its client is whoever calls it: a core, or a test.

An add, an abort and a reset are a transition each. A step is one too, or two if any of those
arrives while the model runs.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.request import RequestStatus

from conformance.check.invariants import progress
from conformance.observation import calls, events
from conformance.observation.events import Event
from conformance.observation.profile import OFFLOADING
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import Tokens
from conformance.probes import hooks, request_tables
from conformance.probes.v1.blocks import BlockProbe
from conformance.probes.v1.connectors import any_connector, kind_of, offloading
from conformance.probes.v1.encoder import EncoderProbe
from conformance.probes.v1.facts import facts_of
from conformance.probes.v1.read_interval import Pace
from conformance.probes.v1.scheduler import SchedulerProbe, execution, outline_of_execution
from conformance.watch import SCHEDULER, checks, coverage, lingering
from conformance.watch.guard import Guard, Leaving
from conformance.watch.recorder import Recorder
from conformance.watch.reporter import reporter

_SMALL_POOL = 2048
_TOO_COSTLY = f"only full checks follow it past the first {checks.FIRST_TRANSITIONS} transitions"
_OLDER_RUNNER = "only the V2 model runner is modelled"
_UP_TO_THE_SCHEDULER = {RequestStatus.WAITING, RequestStatus.RUNNING, RequestStatus.PREEMPTED}
_MORE_INPUT, _SHUTDOWN = calls.MethodCalled("add_request"), calls.MethodCalled("shutdown")


class WatchedScheduler:
    def __init__(self, scheduler: Any, core: Any, guard: Guard) -> None:
        """It has had no request yet. `core` is None if it has none."""
        config = scheduler.vllm_config
        self._scheduler, self._core, self._guard = scheduler, core, guard
        self.events: list[Event] = []  # of the transition that is open
        self._live: dict[str, Any] = {}
        self._depth, self._has_decided, self._has_failed = 0, False, False
        self._reads: bool | None = None  # the pools, at the end of this transition
        in_flight = core.batch_queue_size if core else config.max_concurrent_batches
        self.profile, skips = coverage.profile_and_skips(scheduler, in_flight)
        self._follows_blocks = "slot-count" not in skips
        # Whether a request may hold no block of a chunk depends on each one of its steps.
        self._may_skim = all(group.kind != "chunked local" for group in self.profile.groups)
        self._reporter, self._are_full = reporter(), checks.are_full()
        device = config.device_config.device.type
        engine = self._reporter.begin_engine(config.model_config.model, device)
        self._recorder = Recorder(engine, scheduler)
        with hooks.guarded_by(guard):
            self._attach_probes()
        self._last = self._snapshot(reads=True)
        skips |= coverage.NEVER_CHECKED
        without = skips.keys() - {"slot-count"}
        self._checks = checks.Checks(self.profile, self._last, without, self._tables, SCHEDULER)
        self._checks.engine = engine
        if not self._checks.monitor.ledger.shadow:
            self._blocks.ignore_contents()
        self._is_always_excused = "progress" in skips
        self._reporter.skip(skips)
        self._intercept()

    def _attach_probes(self) -> None:
        scheduler, emit = self._scheduler, self.events.append
        self._paces = for_blocks, for_chunks = Pace(_SMALL_POOL), Pace(_SMALL_POOL)
        self._blocks = BlockProbe(scheduler, emit, for_blocks)
        self._probe = SchedulerProbe(scheduler, emit, self._blocks.holds)
        images = scheduler.encoder_cache_manager
        has_images = images.cache_size and self._follows_blocks
        self._encoder = EncoderProbe(images) if has_images else None
        self._sent_images = lingering.EncoderOutputs(scheduler)
        self._deferred = lingering.DeferredFrees(scheduler, self.profile.in_flight)
        self._connector = self._host = None
        if scheduler.connector:
            self._connector = any_connector.SchedulerSide(scheduler, emit, for_chunks)
        if kind_of(scheduler.vllm_config) == OFFLOADING and offloading.is_observable():
            self._host = offloading.SchedulerSide(scheduler, lambda _: None, for_chunks)

    def _intercept(self) -> None:
        intercept, scheduler = self._guard.intercept, self._scheduler
        intercept(scheduler, "add_request", self._adding)
        intercept(scheduler, "finish_requests", self._aborting)
        intercept(scheduler, "reset_prefix_cache", self._resetting)
        intercept(scheduler, "reset_encoder_cache", self._sent_images.clear)
        intercept(scheduler, "schedule", self._deciding)
        intercept(scheduler, "update_from_output", self._answering)
        intercept(scheduler, "shutdown", self._shutting_down)
        if self._core:
            # So that a decision which the core keeps back does not count as sent.
            intercept(self._core.model_executor, "execute_model", self._sending)
            intercept(self._core, "step_fn", self._stepping)

    def _enter(self, done: Callable[[Any], None], op: calls.EngineCall) -> Leaving | None:
        """What the scheduler asks of itself is part of the call that it is in."""
        if self._depth or self._has_failed:
            return None
        self._depth = 1

        def leave(result: Any, error: BaseException | None) -> None:
            self._depth = 0
            if error:
                self._fail(op, error)
            else:
                done(result)

        return leave

    def _interrupt_step(self) -> None:
        if self.events and not (self._depth or self._has_failed):
            self._close(calls.STEP)

    def _adding(self, request: Any) -> Leaving | None:
        if self._has_failed:
            self._guard.lose("the engine goes on after an exception, which may have left it amiss")
            return None
        self._interrupt_step()
        name = request.request_id
        if name in self._live and self._live[name].resumable:
            return self._enter(partial(self._continued, self._live[name]), _MORE_INPUT)
        facts, tokens = facts_of(request), tuple(request.all_token_ids)
        self._live[name] = request
        self._recorder.added(request, facts)
        self._reporter.count("requests")
        op = calls.AddRequest(facts)
        return self._enter(lambda _: self._close(op, tokens), op)

    def _continued(self, session: Any, _: object) -> None:
        """The end of a session's input aborts it, if it has nothing left to answer."""
        is_over = session.is_finished()
        self._close(calls.AbortRequests((session.request_id,)) if is_over else _MORE_INPUT)

    def _aborting(self, request_ids: Iterable[str] | None, *_: object, **__: object) -> Any:
        if self._depth:
            return None
        # An iterator cannot be read twice, so those that it names are told by their having ended.
        if not isinstance(request_ids, list | tuple | set):
            request_ids = (request_ids,) if isinstance(request_ids, str) else None
        given = self._live if request_ids is None else request_ids
        if not (names := tuple(name for name in given if name in self._live)):
            return self._enter(lambda _: None, calls.AbortRequests(tuple(given)))
        self._interrupt_step()

        def aborted(_: object) -> None:
            ended = (name for name in names if self._live[name].is_finished())
            op = calls.AbortRequests(tuple(ended) if request_ids is None else names)
            for name in op.ids:
                self._recorder.write("abort", id=name)
            self._close(op)

        return self._enter(aborted, calls.AbortRequests(names))

    def _resetting(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> Any:
        self._interrupt_step()
        op = calls.ResetPrefixCache(reset_running_requests, reset_connector)
        self._recorder.write("reset", force=op.force, offloaded=op.offloaded)
        return self._enter(lambda _: self._close(op), op)

    def _stepping(self) -> Leaving:
        self._recorder.steps += 1

        def leave(_: object, error: BaseException | None) -> None:
            if error:
                self._fail(calls.STEP, error)
            else:
                self._interrupt_step()
                self._idle_if_abandoned()

        return leave

    def _idle_if_abandoned(self) -> None:
        """A core that sees no work takes no step, which is as any number of idle ones."""
        if self._live and not (self._scheduler.has_requests() or self._core.batch_queue):
            is_excused = self._has_failed or self._is_always_excused or self._waits_for_others()
            for _ in range(0 if is_excused else progress.IDLE_STEPS + 1):
                self._reads = True
                self._close(calls.STEP)

    def _deciding(self, *_: object, **__: object) -> Leaving | None:
        if self._has_decided:
            self._interrupt_step()
        self._has_decided = True
        self._recorder.steps += not self._core
        return self._enter(lambda made: None if self._core else self._sending(made), calls.STEP)

    def _sending(self, scheduler_output: Any, *_: object, **__: object) -> None:
        if self._has_failed:
            return
        ledger = self._checks.monitor.ledger
        # The older model runner is sent a preempted request as one that goes on.
        is_older = any(new.prefill_token_ids is None for new in scheduler_output.scheduled_new_reqs)
        self._may_skim &= not is_older
        if ledger.shadow and (is_older or self._checks.is_sampling):
            ledger.drop_shadow()
            self._blocks.ignore_contents()
            self._reporter.skip({"state-provenance": _OLDER_RUNNER if is_older else _TOO_COSTLY})
        if self._encoder:
            self._checks.report(self._sent_images.after_sending(scheduler_output))
        self._probe.tells_samples = bool(ledger.shadow)
        is_whole = self._is_reading() or ledger.shadow or not self._may_skim
        self.events.append((execution if is_whole else outline_of_execution)(scheduler_output))

    def _answering(self, scheduler_output: Any, *_: object, **__: object) -> Leaving | None:
        return self._enter(partial(self._answered, scheduler_output), calls.STEP)

    def _answered(self, decision: Any, by_client: Any) -> None:
        self._probe.note_endings()
        if decision.num_scheduled_tokens and self._follows_blocks:
            self._checks.report(self._deferred.after_a_step_with_work(self._last.pools[0]))
        for outputs in by_client.values():
            for output in [each for each in outputs.outputs if each.finish_reason is not None]:
                request = self._live.get(output.request_id)
                # Each answer of a session has a reason.
                if request and (request.is_finished() or not request.resumable):
                    self.events.append(_last_output(request, str(output.finish_reason)))
        self._close(calls.STEP)

    def _shutting_down(self) -> None:
        if not (self._has_failed or self.events):
            self._reads = True
            self._close(_SHUTDOWN)
        self._has_failed = True
        self._reporter.save()

    def _fail(self, op: calls.EngineCall, error: BaseException) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        # A test sees the exception itself, and a shutdown ends the workers under the core.
        is_stopping = not self._core or (
            isinstance(self._core, EngineCoreProc) and not self._core.is_running()
        )
        if isinstance(error, Exception) and not is_stopping:
            self._recorder.write("crash")
            self._checks.observe(op, [*self.events, checks.failure_from(error)], None)
        self._guard.is_off = is_stopping

    def _is_reading(self) -> bool:
        if self._reads is None:
            self._reads = self._checks.is_reading_due(self.profile.blocks)
        return self._reads

    def _close(self, op: calls.EngineCall, tokens: Tokens = ()) -> None:
        self._probe.note_endings()
        is_idle = op is calls.STEP and self._checks.monitor.ledger.steps_without_work
        if self._is_always_excused or (is_idle and self._waits_for_others()):
            self.events.append(events.Excused())
        self._last, was_busy = self._snapshot(self._is_reading()), bool(self._live)
        for event in self.events:
            if type(event) is events.Ended and (request := self._live.pop(event.name, None)):
                self._recorder.ended(request, event.reason)
                self._reporter.count(f"ended: {event.reason}")
            elif type(event) is events.Preempted:
                self._recorder.write("preempt", id=event.name)
                self._reporter.count("preemption")
            elif type(event) is events.Loading:
                self._recorder.write("load", id=event.name)
                self._reporter.count("load")
        self._checks.step = self._recorder.steps
        self._checks.observe(op, self.events, self._last, tokens)
        self.events.clear()
        self._has_decided, self._reads = False, None
        self._reporter.status["transitions"] += 1
        if was_busy and not self._live:
            # No transition may follow for a long time.
            self._reporter.save()
        self._reporter.save_if_due()

    def _waits_for_others(self) -> bool:
        """For a pause to end, a grammar to compile, or a session's input."""
        statuses = (each.status for each in self._live.values())
        return bool(self._scheduler.pause_state) or not _UP_TO_THE_SCHEDULER.issuperset(statuses)

    def _snapshot(self, reads: bool) -> Snapshot:
        pending = self._probe.pending()
        if not reads:
            return Snapshot(self._last.pools, *pending, is_stale=True)
        for pace in () if self._are_full else self._paces:
            pace.hasten()
        blocks = self._blocks.pool(self._connector.borrowed() if self._connector else ())
        pools = [blocks] if self._follows_blocks else []
        pools += [self._encoder.pool()] if self._encoder else []
        pools += self._host.pools() if self._host else []
        return Snapshot(tuple(pools), *pending)

    def _tables(self, names: Collection[str]) -> request_tables.Tables:
        """A connector may keep a request until a time-out of its own."""
        scheduler = self._scheduler
        return request_tables.tables_holding((scheduler,), names, but_for=(scheduler.connector,))


def _last_output(request: Any, reason: str) -> events.Output:
    tokens = tuple(request.output_token_ids)
    # That an ending is an error or a repetition says nothing of its length.
    reason = reason if reason == "length" else "stop"
    return events.Output(request.request_id, 0, tokens, reason, True)
