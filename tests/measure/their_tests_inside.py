"""Run by vLLM's interpreter, in its source distribution: its `tests/v1/core`, with each fault.

The tests run once unchanged, to see which pass with no GPU and which lines each of those runs. For
a fault, a forked process then runs the tests that reach its line, the quickest first.
"""

import json
import os
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

_HANG_SECONDS = 30
_NEED_A_MODEL = "not e2e"


def stand_in_models(folder):
    """The tests read the configs of these, and no weights."""
    import transformers

    configs = {
        "facebook/opt-125m": ("OPTConfig", "OPTForCausalLM"),
        "facebook/opt-350m": ("OPTConfig", "OPTForCausalLM"),
        "llava-hf/llava-1.5-7b-hf": ("LlavaConfig", "LlavaForConditionalGeneration"),
        "Qwen/Qwen3-0.6B": ("Qwen3Config", "Qwen3ForCausalLM"),
        "Qwen/Qwen1.5-7B": ("Qwen2Config", "Qwen2ForCausalLM"),
    }
    places = {name: str(folder / name) for name in configs}
    for name, (kind, architecture) in configs.items():
        config = getattr(transformers, kind)(architectures=[architecture], dtype="float16")
        config.save_pretrained(places[name])
    Path(os.environ["VLLM_MODEL_REDIRECT_PATH"]).write_text(json.dumps(places))


class Runner:
    def __init__(self, faults, out):
        self._faults, self._out = faults, out

    def pytest_runtestloop(self, session):
        from tests_of_ours.faults.mutants import Mutant

        from conformance.engines import edits

        mutants = {name: Mutant.named(name) for name in self._faults}
        files = {n: edits.resolve(m.function).__code__.co_filename for n, m in mutants.items()}
        passing = _in_a_fork(lambda: _baseline(session.items, set(files.values())))
        caught = {}
        for name, mutant in mutants.items():
            place = f"{files[name]}:{mutant.line}"
            reaching = sorted((s, at) for at, (s, lines) in passing.items() if place in lines)
            items = [session.items[int(at)] for _, at in reaching]
            caught[name] = _in_a_fork(lambda m=mutant, i=items: _first_failure(m, i), "a hang")
            print(name, len(items), caught[name], flush=True)
        counts = {"collected": len(session.items), "passing": len(passing)}
        self._out.write_text(json.dumps({**counts, "caught": caught}))
        return True


def _passes(item):
    from _pytest.runner import runtestprotocol

    signal.alarm(_HANG_SECONDS)
    reports = runtestprotocol(item, log=False)
    if os.environ.get("WHY"):
        for r in reports:
            if r.failed:
                print(item.nodeid, str(r.longrepr).splitlines()[-3:], flush=True)
    return all(report.passed for report in reports)


def _baseline(items, files):
    """For each test that passes, its seconds and the lines that it runs."""
    lines, passing = defaultdict(set), {}

    def tracer(frame, *_):
        if (file := frame.f_code.co_filename) in files:
            lines[file].add(frame.f_lineno)
            return tracer
        return None

    signal.signal(signal.SIGALRM, _give_up)
    for place, item in enumerate(items):
        lines.clear()
        began = time.monotonic()
        sys.settrace(tracer)
        if _passes(item):
            run = [f"{file}:{line}" for file, each in lines.items() for line in each]
            passing[place] = time.monotonic() - began, run
        sys.settrace(None)
        if os.environ.get("WHY") and time.monotonic() - began > 2:
            print("SLOW", item.nodeid, time.monotonic() - began)
    return passing


def _give_up(*_):
    raise TimeoutError


def _first_failure(mutant, items):
    from tests_of_ours.faults import mutants

    from conformance.engines import edits

    mutants.apply(mutant, edits.Changes())
    return next((item.nodeid for item in items if not _passes(item)), None)


def _in_a_fork(function, if_lost=None):
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            with open(writing, "w") as pipe:
                json.dump(function(), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(text) if text else if_lost
