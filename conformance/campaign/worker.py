"""One worker's share of a campaign, as the pytest module that xdist runs."""

import os
import pickle
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from conformance import extensions
from conformance.campaign.confirm import confirm
from conformance.campaign.journal import Journal
from conformance.campaign.order import FOLDER_VARIABLE, KEY, News, Order
from conformance.engines import EngineError
from conformance.process.supervisor.supervised import SupervisedEngine, Target
from conformance.releases import choice
from conformance.run.model_choice import choose_models
from conformance.search.search import Plan, Search
from conformance.trace.errors import BadInput
from conformance.trace.write import dumps
from conformance.triage.baseline import Baseline
from conformance.triage.known import known_for

_PULSE_SECONDS = 1.0
# xdist hands each worker two tests at first. The rest are for those that replace lost ones.
_SPARE_TURNS = 200


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    workers = metafunc.config.workerinput["workercount"]  # type: ignore[attr-defined]
    metafunc.parametrize("turn", range(2 * workers + _SPARE_TURNS))


def test_share(request: pytest.FixtureRequest, turn: int) -> None:
    """A worker does its whole share in the first turn that it gets."""
    given = request.config.workerinput.pop(KEY, None)  # type: ignore[attr-defined]
    node = request.node
    os.chdir(os.environ.pop(FOLDER_VARIABLE, os.curdir))

    def send(news: News) -> None:
        carried = [(KEY, pickle.dumps(news))]
        node.ihook.pytest_runtest_logreport(
            report=pytest.TestReport(
                node.nodeid, node.location, {}, "passed", None, "call", user_properties=carried
            )
        )

    if given:
        _Share(send).run(given)


class _Share:
    def __init__(self, send: Callable[[News], None]) -> None:
        self._send = send
        self._news = News(os.getpid())
        self._due = 0.0
        self._findings = 0

    def run(self, given: bytes) -> None:
        journal = None
        try:
            order: Order = pickle.loads(given)
            with Journal(order.name) as journal:
                self._news.legacy = journal.legacy
                self._tell()
                # Hypothesis would leave a folder of its own in the user's.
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
        with ExitStack() as stack:
            engine = stack.enter_context(SupervisedEngine(target, self._pulse, journal.log))
            baseline = None
            if order.baseline:
                base = choice.baseline_for(order.baseline, engine, self._say)
                baseline = stack.enter_context(Baseline(base, engine, self._pulse))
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
            )
            progressed = partial(self._progressed, journal)
            search = Search(engine, plan, progressed, baseline)
            self._news.result = search.result
            self._tell()
            search.run()
            progressed(search)
        self._news.activity = "confirming on the cpu backend"
        confirm(search.result, target, self._pulse)

    def _progressed(self, journal: Journal, search: Search) -> None:
        news, findings = self._news, len(search.result.findings)
        if (search.activity, findings) != (news.activity, self._findings):
            self._due = 0.0
        news.activity, self._findings = search.activity, findings
        news.replayed, news.unplayable = search.replayed, search.unplayable
        self._pulse()
        search.is_over = journal.is_asked_to_stop

    def _say(self, line: str) -> None:
        self._news.lines.append(line)
        self._tell()

    def _pulse(self) -> None:
        if time.monotonic() >= self._due:
            self._tell()

    def _tell(self) -> None:
        self._send(self._news)
        self._news.lines, self._news.legacy = [], None
        self._due = time.monotonic() + _PULSE_SECONDS
