"""A plugin for vLLM's own tests: it bounds each one's time, and writes down how each went."""

import json
import os
import signal
from pathlib import Path

import pytest

_SECONDS = 60
_outcomes = {}


def pytest_itemcollected(item):
    # It collects all garbage after every test, for a GPU's sake.
    item.add_marker("skip_global_cleanup")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it took too long"))
    signal.alarm(_SECONDS)
    try:
        return (yield)
    finally:
        signal.alarm(0)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish():
    Path(os.environ["OUTCOMES"]).write_text(json.dumps(_outcomes))
