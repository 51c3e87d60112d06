"""Programs that print what their process has reported. They run under vLLM's interpreter."""

import gc
import json
import sys
from collections import deque
from random import Random

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from conformance.drive.v1 import images
from conformance.observation.facts import Image
from conformance.observation.tokens import IMAGE_TOKEN
from conformance.probes import names
from conformance.probes.names.survey import Lost
from conformance.probes.names.table import OWNERS
from conformance.watch import plugin, recorder
from conformance.watch.reporter import reporter

_SMALL = {
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": True,
    "max_model_len": 64,
    "max_num_seqs": 8,
    "block_size": 4,
    "max_num_batched_tokens": 24,
}


def _watched(**settings):
    plugin.register()
    return LLM(model="the preset", **_SMALL | settings)


def _prompts(random, count, salts=1):
    shared = [random.randrange(8, 256) for _ in range(13)]
    for _ in range(count):
        own = [random.randrange(8, 256) for _ in range(random.randint(1, 20))]
        tokens = shared[: random.choice((0, 8, 13))] + own
        yield {"prompt_token_ids": tokens, "cache_salt": str(random.randrange(salts))}


def _params(random, longest=12, n=None, **more):
    return SamplingParams(
        max_tokens=random.randint(1, longest),
        n=n or random.choice((1, 1, 1, 2)),
        stop_token_ids=random.choice((None, list(range(8, 60)))),
        detokenize=False,
        **more,
    )


def _generate(llm, random, count, salts=1, longest=12):
    params = [_params(random, longest) for _ in range(count)]
    outputs = llm.generate(list(_prompts(random, count, salts)), params, use_tqdm=False)
    return [(each.num_cached_tokens, [*each.outputs[0].token_ids]) for each in outputs]


def _abort_a_batch(engine, random, children):
    kind = RequestOutputKind.DELTA
    for number, prompt in enumerate(_prompts(random, 12)):
        engine.add_request(f"r{number}", prompt, _params(random, n=children, output_kind=kind))
    for _ in range(4):
        engine.step()
    engine.abort_request([f"r{number}" for number in range(0, 12, 2)] + ["unknown"])
    while engine.has_unfinished_requests():
        engine.step()


def _print(**more):
    print(json.dumps({"status": reporter().status, **more}))


def serve(requests, aborted_children=1, **settings):
    """By default, in a pool so small that requests are preempted."""
    llm, random = _watched(**{"num_gpu_blocks_override": 40} | settings), Random(1)
    answers = []
    try:
        _generate(llm, random, 16)
        _abort_a_batch(llm.llm_engine, random, aborted_children)
        try:
            llm.generate({"prompt_token_ids": [8] * 100}, _params(random), use_tqdm=False)
        except Exception:  # noqa: BLE001 - a refusal, whose type differs between releases
            llm.reset_prefix_cache()
        answers = _generate(llm, random, requests, salts=2)
        llm.llm_engine.engine_core.shutdown()
    finally:
        _print(answers=answers)


def serve_without(name):
    owner, member = name.split(".")
    use = OWNERS[owner].uses[member]
    names.current().lost.append(Lost(owner, member, use, None, (name,)))
    serve(8)


def serve_with_a_longer_window():
    llm = _watched()
    cache = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
    for manager in cache.coordinator.single_type_managers:
        if hasattr(params := manager.manager_config.params, "sliding_window"):
            object.__setattr__(params, "extra_retained_tokens", 4)
    _generate(llm, Random(1), 8)
    _print()


def crowd(**settings):
    """It ends even if a request never does."""
    engine, random = _watched(**{"num_gpu_blocks_override": 20} | settings).llm_engine, Random(1)
    for number, prompt in enumerate(_prompts(random, 8)):
        engine.add_request(str(number), prompt, SamplingParams(max_tokens=24, ignore_eos=True))
    for step in range(400):
        engine.step()
        if step == 8:
            engine.abort_request(["0"])
    _print()


def look_at_images():
    engine = _watched(skip_tokenizer_init=False, encoder_cache_size=16).llm_engine
    for number in range(24):
        prompt = {"prompt_token_ids": [9, *[IMAGE_TOKEN] * 4, 9]}
        prompt |= images.prompt_fields((Image(number, 1, 4),))
        engine.add_request(str(number), prompt, SamplingParams(max_tokens=2, detokenize=False))
        while engine.has_unfinished_requests():
            engine.step()
    _print()


def converse():
    """A session and a pause each keep a request waiting, and neither is a stall."""
    engine = _watched().llm_engine
    core, params = engine.engine_core.engine_core, SamplingParams(max_tokens=3, detokenize=False)

    def send(tokens, resumable):
        prompt = {"type": "token", "prompt_token_ids": tokens}
        request = engine.input_processor.process_inputs(
            "a", prompt, params, supported_tasks=("generate",), resumable=resumable
        )
        core.add_request(*core.preprocess_add_request(request))

    for turn, pauses in enumerate((False, True, False)):
        send([9 + turn] * 5, resumable=True)
        if pauses:
            core.pause_scheduler(mode="keep", clear_cache=False)
        for _ in range(30):
            core.step_fn()
        core.resume_scheduler()
    send([0], resumable=False)
    for _ in range(30):
        core.step_fn()
    _print(live=len(core.scheduler.requests))


def _size_of(root):
    """In bytes, of our objects and the built-in ones that they reach."""
    sizes, queue = {}, [root]
    while queue:
        each = queue.pop()
        is_plain = isinstance(each, dict | list | tuple | set | deque | str | bytes | int)
        if id(each) not in sizes and (is_plain or type(each).__module__.startswith("conformance")):
            sizes[id(each)] = sys.getsizeof(each)
            queue += gc.get_referents(each)
    return sum(sizes.values())


def serve_for_long(rounds, requests):
    llm = _watched(max_num_seqs=64, max_num_batched_tokens=1024, num_gpu_blocks_override=1024)
    random, sizes, files = Random(1), [], []
    # So that the recorder's tables fill, and are dropped, many times in a round.
    recorder._MOST_BLOCKS = 16
    for _ in range(rounds):
        _generate(llm, random, requests, salts=1 << 30, longest=2)
        ours = [each for each in gc.get_objects() if type(each).__name__.startswith("Watched")]
        sizes.append(_size_of(ours))
        files.append(sum(each.stat().st_size for each in reporter().stem.parent.iterdir()))
    _print(sizes=sizes, files=files, watchers=len(ours))
