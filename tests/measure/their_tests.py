"""Run by vLLM's interpreter, beside its own tests: `tests/v1/core`, with each fault in turn.

The tests run once unchanged, to see which pass with no GPU and which lines each of those runs. For
a fault, a forked process then runs the tests that reach its line, the quickest first.
"""

import json
import os
import runpy
import shutil
import signal
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

_OURS = Path(__file__).parents[2]
_HANG_SECONDS = 30
# The tests read these models' configs, and no weights.
_MODELS = {
    "facebook/opt-125m": ("OPTConfig", "OPTForCausalLM"),
    "facebook/opt-350m": ("OPTConfig", "OPTForCausalLM"),
    "llava-hf/llava-1.5-7b-hf": ("LlavaConfig", "LlavaForConditionalGeneration"),
    "Qwen/Qwen3-0.6B": ("Qwen3Config", "Qwen3ForCausalLM"),
    "Qwen/Qwen1.5-7B": ("Qwen2Config", "Qwen2ForCausalLM"),
}


def _stand_in_for_device_and_models():
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_MODEL_REDIRECT_PATH": "models.json"}
    from conformance.process.engine_side import inherited

    inherited.use_tree()
    from conformance.backends import cpu_v1

    cpu_v1.install(with_kernels=False)
    import torch
    import transformers

    from conformance.backends.cpu_v1.platform import StandInPlatform

    StandInPlatform.supported_dtypes = [torch.float16, torch.bfloat16, torch.float32]
    places = {name: str(Path("models", name).absolute()) for name in _MODELS}
    for name, (kind, architecture) in _MODELS.items():
        shutil.copytree(_OURS / "conformance/backends/presets/tokenizer", places[name])
        config = getattr(transformers, kind)(architectures=[architecture], dtype="float16")
        config.save_pretrained(places[name])
    Path("models.json").write_text(json.dumps(places))


class Runner:
    def __init__(self, names):
        self._names = names

    def pytest_runtestloop(self, session):
        from conformance.patching import edits

        mutants = runpy.run_path(_OURS / "tests/faults/mutants.py")
        faults = {name: mutants["Mutant"].named(name) for name in self._names}
        files = {n: edits.resolve(f.function).__code__.co_filename for n, f in faults.items()}
        passing = _in_a_fork(partial(_passing, session.items, set(files.values())))
        caught = {}
        for name, fault in faults.items():
            line = f"{files[name]}:{fault.line}"
            items = [session.items[at] for _, at, lines in sorted(passing) if line in lines]
            plant = partial(mutants["apply"], fault, edits.Changes())
            assert _in_a_fork(partial(_any_fails, plant, ())) is False, f"cannot plant {name}"
            # A test that hangs or ends its process has failed too.
            caught[name] = _in_a_fork(partial(_any_fails, plant, items)) is not False
        counts = {"collected": len(session.items), "passing": len(passing)}
        counts["passed"] = [session.items[at].nodeid for _, at, _ in passing]
        Path("result.json").write_text(json.dumps({**counts, "caught": caught}))
        return True


def _passes(item):
    from _pytest.runner import runtestprotocol

    signal.alarm(_HANG_SECONDS)
    return all(report.passed for report in runtestprotocol(item, log=False))


def _passing(items, files):
    """For each test that passes: its seconds, its place, and the lines that it runs."""
    lines, passing = defaultdict(set), []

    def tracer(frame, *_):
        if (file := frame.f_code.co_filename) in files:
            lines[file].add(frame.f_lineno)
            return tracer
        return None

    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    for place, item in enumerate(items):
        lines.clear()
        began = time.monotonic()
        sys.settrace(tracer if files else None)
        has_passed = _passes(item)
        sys.settrace(None)
        if has_passed:
            run = [f"{file}:{line}" for file, each in lines.items() for line in each]
            passing.append((time.monotonic() - began, place, run))
    return passing


def _any_fails(plant, items):
    plant()
    return not all(map(_passes, items))


def _in_a_fork(function):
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
    return json.loads(text) if text else None


if __name__ == "__main__":
    # Their package `tests` comes before ours.
    sys.path[:1] = [os.getcwd(), "site"]
    sys.path.append(str(_OURS))
    _stand_in_for_device_and_models()
    import pytest

    flags = ["-q", "--noconftest", "--continue-on-collection-errors", "-k", "not e2e"]
    pytest.main(["tests/v1/core", *flags], plugins=[Runner(sys.argv[1:])])
