"""The process that runs one shard's search. It reads its task and sends its status over execnet."""

import gc
import os
import pickle
import time
import traceback
from contextlib import suppress

import execnet
from hypothesis.configuration import set_hypothesis_home_dir

from conformance import extensions
from conformance.campaign.confirm import confirm
from conformance.campaign.crash_log import CrashLog
from conformance.campaign.messages import ShardStatus, ShardTask
from conformance.errors import BadInput, EngineError
from conformance.process.supervisor.supervised import SupervisedEngine, Target
from conformance.releases import catalog, choice
from conformance.run.model_choice import choose_models
from conformance.search.comparison import Comparison
from conformance.search.loop import ExampleLoop
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.model import ALL_PRESETS
from conformance.trace.write import dumps
from conformance.triage.baseline import Baseline
from conformance.triage.known import known_for

_STATUS_SECONDS = 1.0


def serve(channel: execnet.Channel) -> None:
    # Hypothesis makes many short-lived objects, and each collection would scan all that is loaded.
    gc.freeze()
    gc.set_threshold(20_000)
    with suppress(KeyboardInterrupt):
        _ShardProcess(channel).run(channel.receive())


class _ShardProcess:
    def __init__(self, channel: execnet.Channel) -> None:
        self._channel = channel
        self._status = ShardStatus(os.getpid())
        self._due = 0.0
        self._findings = 0
        self._is_asked_to_stop = False

    def run(self, given: bytes) -> None:
        self._channel.setcallback(self._stop)
        crash_log = None
        try:
            task: ShardTask = pickle.loads(given)
            with CrashLog(task.name) as crash_log:
                self._status.previous_crash = crash_log.previous_crash
                self._send_status()
                # Otherwise Hypothesis would create .hypothesis/ in the user's folder.
                set_hypothesis_home_dir(crash_log.folder)
                if task.seconds > 0 and task.transitions > 0:
                    self._search(task, crash_log)
        except BadInput as error:
            self._status.error = error
        except EngineError as error:
            self._status.error = EngineError(str(error))
        except Exception:  # noqa: BLE001 - it is the campaign that tells the user
            ours = "this is a fault in vllm-conformance or a plugin, not in vLLM"
            last = crash_log.last_example if crash_log else None
            example = f"The last example was:\n{dumps(last)}\n" if last else ""
            self._status.error = EngineError(f"{example}{traceback.format_exc()}{ours}")
        self._status.is_last = True
        self._send_status()

    def _search(self, task: ShardTask, crash_log: CrashLog) -> None:
        extensions.load(task.plugins)
        release = choice.choose_for_all(task.vllm, task.models)
        self._status.release = release.as_flag if release else None
        like = Target(
            task.backend,
            None,
            task.hang_seconds,
            task.patch,
            renames=task.renames,
            is_shown=task.compares,
        )
        target = choice.target_for(release, like, self._say)
        self._status.activity = "loading vLLM"
        with SupervisedEngine(target, self._send_if_due, crash_log.log) as engine:
            baseline = None
            if task.baseline:
                baseline = Baseline(choice.baseline_for(task.baseline, engine, self._say), engine)
            model, *more_models = choose_models(engine.build, task.models, task.seed)
            version = task.assumed_version or engine.build.version
            plan = Plan(
                model,
                0 if task.only_replays else task.seconds,
                task.seed,
                task.pinned,
                task.front,
                known_for(version, task.known, task.uses_fixtures),
                task.shrink_seconds,
                tuple(more_models),
                tuple(trace for _, trace in task.earlier),
                task.transitions,
                task.fixtures,
                task.corpus,
                task.deployed_sizes,
                ALL_PRESETS in task.models,
            )
            search = (
                Comparison(engine, plan, self._on_progress, baseline)
                if task.compares and baseline
                else Search(engine, plan, self._on_progress, baseline)
            )
            search.result.notes += (notes := [] if task.compares else catalog.notes_on_age(version))
            self._status.lines += [f"Note: {note}" for note in notes]
            self._status.result = search.result
            self._send_status()
            search.run()
            self._on_progress(search)
        self._status.activity = "confirming on the cpu backend"
        confirm(search.result, target, self._send_if_due)

    def _on_progress(self, search: ExampleLoop) -> None:
        status, findings = self._status, len(search.result.findings)
        if (search.activity, findings) != (status.activity, self._findings):
            self._due = 0.0
        status.activity, self._findings = search.activity, findings
        status.replayed, status.unplayable = search.replayed, search.unplayable
        self._send_if_due()
        search.is_over = self._is_asked_to_stop

    def _stop(self, _: object) -> None:
        self._is_asked_to_stop = True

    def _say(self, line: str) -> None:
        self._status.lines.append(line)
        self._send_status()

    def _send_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._send_status()

    def _send_status(self) -> None:
        try:
            self._channel.send(pickle.dumps(self._status))
        except OSError:
            # The campaign has been stopped, or is gone.
            raise KeyboardInterrupt from None
        self._status.lines, self._status.previous_crash = [], None
        self._due = time.monotonic() + _STATUS_SECONDS
