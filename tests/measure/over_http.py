"""What a plain HTTP client suffers from a bug, at a real `vllm serve`."""

import json
import pickle
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory

from conformance.drive.topology import is_paired
from conformance.observation.profile import SCRIPTED_CONNECTOR
from conformance.process.supervisor.script import run_script
from conformance.trace.model import connector_in
from conformance.trace.ops import OP_NAMES, Abort, Add, Finish, Step
from conformance.triage.impact import OF_THE_MODEL

FAILED = "one request fails"
_ROOT = Path(__file__).parents[2]
# What `http_client` can put in a request.
_SENT = {"id", "prompt", "max_tokens", "count", "n", "priority", "stop_after", "prefix", "images"}
_SENT |= {"per_token", "reports_hits"}
_SCRIPT = """import sys
sys.path.insert(0, {root!r})
from tests.measure import http_client
http_client.main({folder!r})
"""


def obstacle(trace):
    """Why one server and its clients cannot play it."""
    adds = [op for op in trace.ops if isinstance(op, Add)]
    if trace.front == "http":
        return "[another experiment](http-front.md)"
    if trace.expect.invariant == "accounting":
        return "a reader of events or metrics"
    if trace.expect.cause.startswith("start-up"):
        return "no request"
    if is_paired(trace.engine):
        return "two engines"
    if connector_in(trace.engine) == SCRIPTED_CONNECTOR:
        return "our scripted connector"
    if any(add.resumable for add in adds):
        return "a session"
    others = [OP_NAMES[type(op)] for op in trace.ops if type(op) not in (Add, Step, Finish, Abort)]
    unsent = [field for field in fields(Add) if field.name not in _SENT]
    others += [f.name for add in adds for f in unsent if getattr(add, f.name) != f.default]
    return f"`{others[0]}`" if others else None


def suffered(engine, trace, edits):
    """The harm on the release, or None, and the same with the fix. Only `cpu` compares answers."""
    plain = {name: trace.engine[name] for name in trace.engine.keys() & OF_THE_MODEL}
    plain["enable_prefix_caching"] = False
    with TemporaryDirectory() as folder:
        Path(folder, "job").write_bytes(pickle.dumps((trace, engine.build.backend, edits, plain)))
        script = Path(folder, "serve_and_ask.py")
        script.write_text(_SCRIPT.format(root=str(_ROOT), folder=folder))
        done = run_script(engine, script)
        assert done.status == 0, done.output[-6000:]
        seen = json.loads(Path(folder, "seen").read_text())
    return [harm_in(seen[each], seen.get("alone")) for each in ("stock", "fixed")]


def harm_in(seen, alone=None):
    statuses = [call["status"] for call in seen["calls"]]
    if not seen["healthy"]:
        return "crash"
    if 500 in statuses:
        return FAILED
    assert set(statuses) <= {200, "hung up", "no answer"}, f"a request was refused: {seen}"
    if "no answer" in statuses:
        return "stall"
    for call, reference in zip(seen["calls"], alone["calls"], strict=True) if alone else ():
        assert reference["status"] == 200, f"a plain server gave {reference}"
        if call["status"] == 200 and _answer(call["body"]) != _answer(reference["body"]):
            return "wrong output"
    return None


def _answer(body):
    """Its tokens, or how many vectors it has."""
    if "data" in body:
        return [len(each["data"]) for each in body["data"]]
    return [choice["token_ids"] for choice in body["choices"]]
