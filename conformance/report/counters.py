"""A search's counts of situations, grouped and in plain words."""

import re
from http import HTTPStatus

from conformance.findings.results import STARTED_WITH, Result

_REQUESTS, _ABORTS, _SCHEDULING = "Requests", "Aborts and hang-ups", "Scheduling"
_CACHES, _CONNECTORS, _RANKS = "Caches", "Connectors", "Data-parallel ranks"
_OPERATOR, _HTTP, _SEARCH = "An operator's calls", "HTTP", "The search itself"
_ORDER = _REQUESTS, _ABORTS, _SCHEDULING, _CACHES, _CONNECTORS, _RANKS, _OPERATOR, _HTTP, _SEARCH
# The first pattern that matches a counter's whole name gives its group and its words.
_WORDS = (
    ("add: refused, .*|illegal input", _REQUESTS, r"\g<0>"),
    ("add: straight to AsyncLLM.*", _HTTP, "requests sent past it, as no route carries them"),
    ("add: ID used again", _REQUESTS, "added with an ID that was used before"),
    ("add: ((?:beside|pooled) .*)", _REQUESTS, r"added, \1"),
    ("add: (.*)", _REQUESTS, r"added with \1"),
    ("ended: length", _REQUESTS, "ended at their length"),
    ("ended: (.*)", _REQUESTS, r"ended by \1"),
    ("append", _REQUESTS, "more input for a session"),
    ("end_input", _REQUESTS, "a session's input ended"),
    ("session resumed", _REQUESTS, "a session resumed"),
    ("read", _REQUESTS, "a slow client read its outputs"),
    ("read: .*", _REQUESTS, "a session's answers read late"),
    ("release", _REQUESTS, "a held request went on"),
    ("compile", _REQUESTS, "a grammar compiled"),
    ("compile: fails", _REQUESTS, "a grammar failed to compile"),
    ("abort: unknown", _ABORTS, "aborted an unknown ID"),
    ("abort: ended(.*)", _ABORTS, r"aborted after it had ended\1"),
    ("abort: (.*)", _ABORTS, r"aborted while \1"),
    ("abort in step", _ABORTS, "aborted during a step"),
    ("hang-up", _ABORTS, "hung up"),
    ("hang-up: (.*)", _ABORTS, r"hung up, \1"),
    ("idle step", _SCHEDULING, "steps with nothing to run"),
    ("preemption", _SCHEDULING, "preemptions"),
    ("preemption: (.*)", _SCHEDULING, r"preemptions \1"),
    ("prompts chunked|drafts .*|statistics: .*", _SCHEDULING, r"\g<0>"),
    ("(prefix|encoder) cache hit:?(.*)", _CACHES, r"\1 cache hits\2"),
    ("blocks left behind", _CACHES, "blocks that a window or chunk moved past"),
    ("doubted cache entries", _CACHES, "doubtful entries put to the test"),
    ("cache events", _CACHES, "events published"),
    ("transfer", _CONNECTORS, "transfers that the trace ended"),
    ("fail_copy", _CONNECTORS, "copies made to fail"),
    ("(delay|deliver)_messages", _CONNECTORS, r"orders to \1 messages between engines"),
    ("pair: (.*)", _CONNECTORS, r"prefill and decode: \1"),
    ("(?:connector|offloading): .*", _CONNECTORS, r"\g<0>"),
    ("ranks: (.*)", _RANKS, r"\1"),
    ("deliver", _RANKS, "messages delivered one by one"),
    ("call", _OPERATOR, "other methods, in all"),
    ("call: (.*)", _OPERATOR, r"\1()"),
    (r"(?:pause|resume|reset_\w+|\w+_adapter|shut_down)\b.*", _OPERATOR, r"\g<0>"),
    ("response: (.*)", _HTTP, r"answers with \1"),
    ("(/.*): hung up", _HTTP, r"\1: the client hung up"),
)


def grouped(result: Result) -> dict[str, dict[str, int]]:
    """What was never reached comes first in its group. A feature is listed only then."""
    groups: dict[str, dict[str, int]] = {title: {} for title in _ORDER}
    for name, times in sorted(result.reached.items(), key=lambda pair: (pair[1] > 0, pair[0])):
        if not (times and name.startswith(STARTED_WITH)):
            title, words = _placed(name)
            groups[title][words] = groups[title].get(words, 0) + times
    return {title: counts for title, counts in groups.items() if counts}


def never_reached(result: Result) -> list[str]:
    return [_placed(name)[1] for name, times in sorted(result.reached.items()) if not times]


def _placed(name: str) -> tuple[str, str]:
    route, _, status = name.rpartition(": ")
    if route.startswith("/") and (known := [s for s in HTTPStatus if str(s.value) == status]):
        return _HTTP, f"{route}: {status} {known[0].phrase}"
    for pattern, title, words in _WORDS:
        if match := re.fullmatch(pattern, name):
            return title, match.expand(words)
    return _SEARCH, name
