"""A user's program, with the monitor attached and no trace. It runs under vLLM's interpreter."""

import gc
import json
import sys
from collections import deque
from random import Random

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from conformance.watch.llm_engine import WatchedEngine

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
    llm, found = LLM(model="the preset", **_SMALL | settings), []
    return llm, WatchedEngine(llm.llm_engine, found.append), found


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
    llm.generate(list(_prompts(random, count, salts)), params, use_tqdm=False)


def _abort_a_batch(engine, random, children):
    kind = RequestOutputKind.DELTA
    for number, prompt in enumerate(_prompts(random, 12)):
        engine.add_request(f"r{number}", prompt, _params(random, n=children, output_kind=kind))
    for _ in range(4):
        engine.step()
    engine.abort_request([f"r{number}" for number in range(0, 12, 2)] + ["unknown"])
    while engine.has_unfinished_requests():
        engine.step()


def _print(watched, found, **more):
    signatures = [each.signature for each in found]
    more["messages"] = [each.message for each in found]
    print(json.dumps({"transitions": watched.transitions, "found": signatures, **more}))


def serve(requests, aborted_children=1):
    """In a pool so small that requests are preempted."""
    (llm, watched, found), random = _watched(num_gpu_blocks_override=40), Random(1)
    try:
        _generate(llm, random, 16)
        _abort_a_batch(llm.llm_engine, random, aborted_children)
        try:
            llm.generate({"prompt_token_ids": [8] * 100}, _params(random), use_tqdm=False)
        except Exception:  # noqa: BLE001 - a refusal, whose type differs between releases
            llm.reset_prefix_cache()
        _generate(llm, random, requests, salts=2)
    finally:
        _print(watched, found)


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
    (llm, watched, found), random = (
        _watched(max_num_seqs=64, max_num_batched_tokens=1024, num_gpu_blocks_override=1024),
        Random(1),
    )
    sizes = []
    for _ in range(rounds):
        _generate(llm, random, requests, salts=1 << 30, longest=2)
        sizes.append(_size_of(watched))
    _print(watched, found, sizes=sizes)
