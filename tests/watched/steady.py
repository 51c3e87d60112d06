"""An engine under steady load, which takes some steps for each line that it reads, and says what
they cost. It runs under vLLM's interpreter, with its core in its own process."""

import json
import sys
import time
from itertools import count
from random import Random

import psutil
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.sampling_params import RequestOutputKind


def main(model, running, prompt, answer, **settings):
    engine = LLMEngine.from_engine_args(
        EngineArgs(model=model, max_num_seqs=running, enable_prefix_caching=True, **settings)
    )
    random, numbers, spent = Random(0), count(), {"core": 0.0}
    shared = [random.randrange(8, 256) for _ in range(prompt // 2)]

    def timed(call):
        def timing(*arguments):
            began = time.thread_time()
            result = call(*arguments)
            spent["core"] += time.thread_time() - began
            return result

        return timing

    for method in ("get_output", "add_request"):
        setattr(engine.engine_core, method, timed(getattr(engine.engine_core, method)))

    def add():
        own = random.choices(range(8, 256), k=random.randint(prompt // 2, prompt))
        params = SamplingParams(
            max_tokens=random.randint(max(1, answer // 4), answer),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        tokens = shared * random.randrange(2) + own
        engine.add_request(
            str(next(numbers)), {"type": "token", "prompt_token_ids": tokens}, params
        )

    for line in sys.stdin:
        began, spent["core"], tokens, ended = time.monotonic(), 0.0, 0, 0
        for _ in range(int(line)):
            for _ in range(running - engine.get_num_unfinished_requests()):
                add()
            for output in engine.step():
                tokens, ended = tokens + len(output.outputs[0].token_ids), ended + output.finished
        rest = {"tokens": tokens, "ended": ended, "bytes": psutil.Process().memory_info().rss}
        print(
            "cost", json.dumps({"seconds": time.monotonic() - began, **spent, **rest}), flush=True
        )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
