"""Run the workers on pytest-xdist, which starts them, carries their news and replaces them."""

import os
import pickle
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import pytest

from conformance.campaign.order import FOLDER_VARIABLE, KEY, News
from conformance.campaign.shards import Post
from conformance.engines import EngineError

_POST_VARIABLE = "VLLM_CONFORMANCE_POST"
# A worker reports every second, also while it waits for its engine. One that installs does not.
SILENT_SECONDS = 180
_MOST_SESSIONS_FOR_EACH_POST = 5
# The user's pytest settings and plugins are for the user's tests.
_ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
_STEP_ASIDE = "import os; os.environ[channel.receive()] = os.getcwd(); os.chdir(os.sep)"
_ARGUMENTS = (
    *("--pyargs", "conformance.campaign.worker", "--noconftest", f"--config-file={os.devnull}"),
    *(
        f"-pno:{name}"
        for name in ("cacheprovider", "faulthandler", "logging", "terminal", "tmpdir")
    ),
    *("-pxdist.plugin", "--dist=load", "--maxschedchunk=1", "--max-worker-restart=1000000"),
    *("--assert=plain", "--capture=no", "-Wignore"),
)


def run_posts(posts: Sequence[Post], on_news: Callable[[Post], None]) -> None:
    """xdist ends its session if a host cannot be reached. The other posts go on in a new one."""
    for _ in range(_MOST_SESSIONS_FOR_EACH_POST * len(posts)):
        if not (waiting := [post for post in posts if not post.is_done]):
            return
        _Session(waiting, on_news).run()
    for post in posts:
        if not post.is_done:
            post.give_up(EngineError("pytest-xdist keeps ending before its worker has"))


class _Session:
    def __init__(self, posts: list[Post], on_news: Callable[[Post], None]) -> None:
        self._posts = {str(post.number): post for post in posts}
        self._on_news = on_news
        self._nodes: dict[Post, Any] = {}
        self._silence: Counter[Post] = Counter()
        self._unreached = list(posts)
        self._interrupted = False
        self._error: BaseException | None = None
        self._our_error: BaseException | None = None
        self._over = threading.Event()

    def run(self) -> None:
        settings = "".join(f"//env:{name}={value}" for name, value in _ENVIRONMENT.items())
        specs = [
            f"--tx={post.spec}{settings}//env:{_POST_VARIABLE}={number}"
            for number, post in self._posts.items()
        ]
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            # xdist sends our arguments to each worker, and cannot if one is not UTF-8.
            with patch.dict(os.environ, _ENVIRONMENT), patch.object(sys, "argv", [KEY]):
                pytest.main([*_ARGUMENTS, *specs], plugins=[self])
        finally:
            self._over.set()
        if self._interrupted:
            raise KeyboardInterrupt
        if self._our_error:
            raise self._our_error
        if self._unreached:
            reason = f"{type(self._error).__name__}: {self._error}"
            self._unreached[0].give_up(EngineError(f"it cannot be reached: {reason}"))
        for post in self._nodes:
            if not post.is_done and not self._unreached:
                post.lose_worker(None)

    def _post_of(self, node: Any) -> Post:
        return self._posts[node.gateway.spec.env[_POST_VARIABLE]]

    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        """xdist asks a new worker for its folder, and cannot carry one that is not UTF-8."""
        if not os.getcwd().isprintable():
            channel = gateway.remote_exec(_STEP_ASIDE)
            channel.send(FOLDER_VARIABLE)
            channel.waitclose()

    def pytest_configure_node(self, node: Any) -> None:
        post = self._post_of(node)
        self._nodes[post] = node
        if post in self._unreached:
            self._unreached.remove(post)
        node.workerinput[KEY] = pickle.dumps(post.next_order())

    def pytest_runtest_logreport(self, report: Any) -> None:
        if carried := dict(report.user_properties).get(KEY):
            post = self._post_of(report.node)
            news: News = pickle.loads(carried)
            self._silence[post] = 0
            try:
                post.hear(news)
                self._on_news(post)
            except Exception as error:
                self._our_error = error
                raise

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._our_error = EngineError(f"a worker cannot load its search:\n{report.longrepr}")

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        post = self._post_of(node)
        del self._nodes[post]
        silent = self._silence.pop(post, 0)
        if usage := getattr(node, "workeroutput", {}).get("usage_error"):
            post.give_up(EngineError(f"is vllm-conformance installed there? {' '.join(usage)}"))
        elif error and error != "keyboard-interrupt":
            if not post.is_done:
                post.lose_worker("hang" if silent >= SILENT_SECONDS else "exit", silent)
            elif not self._nodes:
                pytest.exit("no worker is left")

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interrupted = isinstance(excinfo.value, KeyboardInterrupt)

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        self._error = excinfo.value
        return True

    def _watch(self) -> None:
        """Seconds are counted as they are lived, so a suspended campaign blames no worker."""
        while not self._over.wait(1):
            for post, node in list(self._nodes.items()):
                news = post.news
                if news is None or news.activity == "starting" or news.is_last:
                    continue
                self._silence[post] += 1
                if self._silence[post] == SILENT_SECONDS:
                    self._end(node, news.pid)

    def _end(self, node: Any, pid: int) -> None:
        spec, link = node.gateway.spec, node.gateway._io
        with suppress(OSError):
            if spec.popen and not spec.via:
                # It writes its stacks to its journal.
                os.kill(pid, signal.SIGUSR1)
                self._over.wait(1)
            link.kill()
            link.close_write()
            if spec.socket:
                link.close_read()
