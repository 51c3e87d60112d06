"""The half of `confirm` that runs in vLLM's Python, where `tests` is vLLM's package."""

import gc
import json
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import pytest

from conformance.patching.edits import Changes, DoesNotApply, Edit

# An undoing that fails the test in one of these ways is itself broken.
SLIPS = ("NameError", "UnboundLocalError", "SyntaxError", "IndentationError")


def write_stand_in_models():
    """A folder with a model's name is found before the hub is asked. No weights are needed."""
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2")
    for name, config in {
        "facebook/opt-125m": hf.OPTConfig(architectures=["OPTForCausalLM"]),
        "Qwen/Qwen3-0.6B": hf.Qwen3Config(architectures=["Qwen3ForCausalLM"]),
        "Qwen/Qwen3.5-0.8B": hf.Qwen3Config(architectures=["Qwen3ForCausalLM"]),
        "meta-llama/Llama-3.2-1B": hf.LlamaConfig(architectures=["LlamaForCausalLM"]),
        "vllm/tiny-random-LlamaForCausalLM": hf.LlamaConfig(architectures=["LlamaForCausalLM"]),
    }.items():
        config.save_pretrained(name)
        tokenizer.save_pretrained(name)

    images = hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    for name, token in {
        "llava-hf/llava-1.5-7b-hf": "<image>",
        "llava-hf/llava-onevision-qwen2-0.5b-ov-hf": "<image>",
        "hf-internal-testing/tiny-random-Qwen2VLForConditionalGeneration": "<|image_pad|>",
    }.items():
        tokenizer.add_tokens([token], special_tokens=True)
        hf.LlavaConfig(
            architectures=["LlavaForConditionalGeneration"],
            image_token_index=len(tokenizer) - 1,
            text_config={"model_type": "llama", "max_position_embeddings": 4096},
        ).save_pretrained(name)
        hf.LlavaProcessor(images, tokenizer, patch_size=14, image_token=token).save_pretrained(name)


def load_vllm():
    from vllm.config import ModelConfig
    from vllm.platforms import current_platform

    # The CPU platform would overrule what the tests ask for, such as async scheduling.
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    for module in ("tests.conftest", "tests.utils", "tests.v1.core.utils"):
        import_module(module)
    write_stand_in_models()
    ModelConfig(model="facebook/opt-125m", dtype="float16")
    gc.freeze()


class Outcomes:
    """A pytest plugin."""

    def __init__(self):
        self.passed, self.failed, self.broken = 0, [], []

    def pytest_itemcollected(self, item):
        item.add_marker("skip_global_cleanup")

    def pytest_runtest_logreport(self, report):
        self.passed += report.when == "call" and report.passed

    def pytest_exception_interact(self, call, report):
        reason = f"{call.excinfo.typename}: {call.excinfo.value}".splitlines()[0][:160]
        is_slip = any(f"{slip}: " in report.longreprtext for slip in SLIPS)
        (self.broken if is_slip or call.when == "collect" else self.failed).append(reason)


def outcome_of(test, undoing):
    try:
        Changes().apply(Edit(*edit) for edit in undoing)
    except (DoesNotApply, SyntaxError) as error:
        return "broke", repr(error)
    if test.startswith("tests/v1/engine/test_engine_core.py::"):
        # The file skips itself without a GPU, although some of its tests use only mocks.
        with patch("pytest.skip"):
            import_module("tests.v1.engine.test_engine_core")
    seen = Outcomes()
    pytest.main([test, "-xq", "-rs", "--tb=short", "-p", "no:cacheprovider"], plugins=[seen])
    if seen.broken:
        return "broke", seen.broken[0]
    if seen.failed:
        return "failed", seen.failed[0]
    return ("passed", f"{seen.passed} cases") if seen.passed else ("broke", "skipped or not found")


def forked(test, undoing, log, seconds):
    context = get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        os.setpgid(0, 0)
        with log.open("w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        outcome = outcome_of(test, undoing)
        sys.stdout.flush()
        theirs.send(outcome)

    child = context.Process(target=run)
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(seconds) else ("broke", f"no end within {seconds} s")
    except EOFError:
        return "broke", "the process died"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()


def is_confirmed(fix, logs, seconds):
    for run, undoing, wanted in (("stock", (), "passed"), ("undone", fix["undoing"], "failed")):
        outcome, detail = forked(fix["test"], undoing, logs / f"{fix['name']}.{run}.log", seconds)
        if outcome != wanted:
            print(f"UNCONFIRMED {fix['name']}: the {run} run {outcome} ({detail})", flush=True)
            return False
    print(f"confirmed   {fix['name']}: {detail}", flush=True)
    return True


if __name__ == "__main__":
    plan = json.load(sys.stdin)
    load_vllm()
    results = [is_confirmed(fix, Path(plan["logs"]), plan["seconds"]) for fix in plan["fixes"]]
    sys.exit(not all(results))
