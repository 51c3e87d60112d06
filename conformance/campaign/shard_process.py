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
from conformance.campaign.journal import Journal
from conformance.campaign.messages import News, Order
from conformance.errors import BadInput, EngineError
from conformance.process.supervisor.supervised import SupervisedEngine, Target
from conformance.releases import catalog, choice
from conformance.run.model_choice import choose_models
from conformance.search.search import Plan, Search
from conformance.trace.model import ALL_PRESETS
from conformance.trace.write import dumps
from conformance.triage.baseline import Baseline
from conformance.triage.known import known_for

_PULSE_SECONDS = 1.0


def serve(channel: execnet.Channel) -> None:
    # Hypothesis makes many short-lived objects, and each collection would scan all that is loaded.
    gc.freeze()
    gc.set_threshold(20_000)
    with suppress(KeyboardInterrupt):
        _ShardProcess(channel).run(channel.receive())


class _ShardProcess:
    def __init__(self, channel: execnet.Channel) -> None:
        self._channel = channel
        self._news = News(os.getpid())
        self._due = 0.0
        self._findings = 0
        self._searching: Search | None = None
        self._is_asked_to_stop = False

    def run(self, given: bytes) -> None:
        self._channel.setcallback(self._hear)
        journal = None
        try:
            order: Order = pickle.loads(given)
            with Journal(order.name) as journal:
                self._news.legacy = journal.legacy
                self._tell()
                # Otherwise Hypothesis would create .hypothesis/ in the user's folder.
                set_hypothesis_home_dir(journal.folder)
                if order.seconds > 0 and order.transitions > 0:
                    self._search(order, journal)
        except BadInput as error:
            self._news.error = error
        except EngineError as error:
            self._news.error = EngineError(str(error))
        except Exception:  # noqa: BLE001 - it is the campaign that tells the user
            ours = "this is a fault in vllm-conformance or a plugin, not in vLLM"
            last = journal.last_example if journal else None
            example = f"The last example was:\n{dumps(last)}\n" if last else ""
            self._news.error = EngineError(f"{example}{traceback.format_exc()}{ours}")
        self._news.is_last = True
        self._tell()

    def _search(self, order: Order, journal: Journal) -> None:
        extensions.load(order.plugins)
        release = choice.choose_for_all(order.vllm, order.models)
        self._news.release = release.as_flag if release else None
        like = Target(order.backend, None, order.hang_seconds, order.patch, renames=order.renames)
        target = choice.target_for(release, like, self._say)
        self._news.activity = "loading vLLM"
        with SupervisedEngine(target, self._pulse, journal.log) as engine:
            baseline = None
            if order.baseline:
                baseline = Baseline(choice.baseline_for(order.baseline, engine, self._say), engine)
            model, *more_models = choose_models(engine.build, order.models, order.seed)
            version = order.assumed_version or engine.build.version
            plan = Plan(
                model,
                order.seconds,
                order.seed,
                order.pinned,
                order.front,
                known_for(version, order.known, order.uses_fixtures),
                order.shrink_seconds,
                tuple(more_models),
                tuple(trace for _, trace in order.earlier),
                order.transitions,
                order.fixtures,
                order.corpus,
                order.deployed_sizes,
                ALL_PRESETS in order.models,
            )
            search = self._searching = Search(engine, plan, self._progressed, baseline)
            search.result.notes += (notes := catalog.notes_on_age(version))
            self._news.lines += [f"Note: {note}" for note in notes]
            self._news.result = search.result
            self._tell()
            search.run()
            self._progressed(search)
        self._news.activity = "confirming on the cpu backend"
        confirm(search.result, target, self._pulse)

    def _progressed(self, search: Search) -> None:
        news, findings = self._news, len(search.result.findings)
        if (search.activity, findings) != (news.activity, self._findings):
            self._due = 0.0
        news.activity, self._findings = search.activity, findings
        news.replayed, news.unplayable = search.replayed, search.unplayable
        if search.guide:
            news.new_entries += search.guide.unshared
            search.guide.unshared = []
        self._pulse()
        search.is_over = self._is_asked_to_stop

    def _hear(self, message: bytes | None) -> None:
        """A message holds other shards' corpus entries, or else asks this shard to stop."""
        if not isinstance(message, bytes):
            self._is_asked_to_stop = True
        elif self._searching:
            self._searching.from_other_shards.append(pickle.loads(message))

    def _say(self, line: str) -> None:
        self._news.lines.append(line)
        self._tell()

    def _pulse(self) -> None:
        if time.monotonic() >= self._due:
            self._tell()

    def _tell(self) -> None:
        try:
            self._channel.send(pickle.dumps(self._news))
        except OSError:
            # The campaign has been stopped, or is gone.
            raise KeyboardInterrupt from None
        self._news.lines, self._news.legacy, self._news.new_entries = [], None, []
        self._due = time.monotonic() + _PULSE_SECONDS
