"""How far rounding alone moves a logprob. Batches of eight requests, in chunks of drawn sizes and
with shared prefixes, are compared with each request alone, as `output-isolation` does. This is vLLM
0.34.0 on its CUDA platform class with the stand-in kernels, which compute in float32 and round what
they store. A GPU's kernels also round within, so each tolerance is at least four times the shift.
"""

import sys
import tempfile
from pathlib import Path
from random import Random

from conformance.invariants import output_isolation
from conformance.observation import Setup
from conformance.run import Run, run_alone
from conformance.trace.ops import Add, Prefix, Step
from tests import paper_cuda
from tests.measure import tables

_TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = {
    ("jamba", "float16"): 80_000,
    **{(m, "float16"): 2_000 for m in ("mamba", "mamba2", "nemotron-h")},
    **{(m, "bfloat16"): 2_000 for m in ("jamba", "mamba", "mamba2", "nemotron-h")},
    ("jamba", "float32"): 2_000,
    **{(_TRAINED, dtype): 300 for dtype in ("float16", "bfloat16", "float32")},
}


def compare(engine, model, dtype, tokens):
    """The tokens compared, the greatest shift, and the requests that would be findings."""
    random, compared, shift, alarms = Random(1), 0, 0.0, 0
    while compared < tokens:
        settings = {"dtype": dtype, "block_size": 16, "max_model_len": 96, "max_num_seqs": 8}
        settings |= {"max_num_batched_tokens": random.choice((16, 24, 48, 96))}
        settings |= {"enable_prefix_caching": True, "num_gpu_blocks_override": 64}
        engine.start(Setup(model, "sync", settings))
        run = Run(engine)
        for number in range(8):
            prompt = random.randint(2, 50)
            prefix = Prefix(f"{compared}:0", random.randint(1, prompt)) if number % 2 else None
            run.apply(Add(f"{compared}:{number}", prompt, 40, prefix=prefix))
            run.apply(Step(random.randint(1, 3)))
        run.settle()
        for call in [] if run.stopped else run.ledger.calls:
            together, (alone, _) = call.outputs[0], run_alone(engine, call)
            pairs = enumerate(zip(together.tokens, alone.tokens, strict=True), 1)
            compared += next((n for n, (one, other) in pairs if one != other), len(alone.tokens))
            shift = max(shift, output_isolation.greatest_shift(together, alone))
            tolerance = engine.profile.tolerance
            alarms += bool(output_isolation.first_difference(together, alone, tolerance))
    return compared, shift, engine.profile.tolerance, alarms


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder, paper_cuda.engine("0.34.0", Path(folder)) as gpu:
        for (model, dtype), tokens in sorted(TOKENS.items(), key=lambda row: row[1]):
            name = f"rounding {model.rpartition('/')[2]} {dtype}"
            compared, shift, *rest = tables.part(name, compare, gpu, model, dtype, tokens)
            rows.append([model, dtype, f"{compared:,}", f"{shift:.2g}", *rest])
            print(rows[-1], file=sys.stderr, flush=True)
    header = ["model", "type", "tokens", "greatest shift", "tolerance", "false alarms"]
    tables.write("rounding", "Rounding", __doc__, tables.table(header, sorted(rows)))


if __name__ == "__main__":
    sys.exit(main())
