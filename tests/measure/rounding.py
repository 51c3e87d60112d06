"""How far rounding alone moves the best logprob. The presets run on vLLM 0.34.0's CUDA platform
class with the stand-in kernels, which compute in float32 and round what they store. The trained
model runs in transformers. None of this ran on a GPU.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from random import Random

from conformance.check.invariants import output_isolation
from conformance.drive.setup import Setup
from conformance.probes.precision import tolerance_for
from conformance.run import in_engine_server
from conformance.run.remote import RemoteRun, run_alone
from conformance.trace.model import PRESETS
from conformance.trace.ops import Add, Prefix, Step
from tests import paper_cuda
from tests.harness import python_of
from tests.measure import tables

_VERSION, _TRAINED = "0.34.0", "HuggingFaceTB/SmolLM2-135M-Instruct"
_HALVES = ("float16", "bfloat16")
_ERRORS = """## Against float32

A GPU's kernels round in their own ways, by the shape of the batch. However they do, two runs differ
by at most the sum of their errors. So each tolerance is at least four times the greatest error
here: twice for the two runs, and twice for what the sample missed. The weights are the same in
every type."""
_SHIFTS = """## Against the lone run

Batches of eight requests, in chunks of drawn sizes and with shared prefixes, are compared with each
request alone, as `output-isolation` does. A token counts up to the first that differs."""


@contextmanager
def _engine():
    with tempfile.TemporaryDirectory() as folder, paper_cuda.engine(_VERSION, Path(folder)) as gpu:
        yield gpu


def _batch(engine, model, dtype, seed):
    random = Random(seed)
    settings = {"dtype": dtype, "block_size": 16, "max_model_len": 96, "max_num_seqs": 8}
    settings |= {"max_num_batched_tokens": random.choice((16, 24, 48, 96))}
    settings |= {"enable_prefix_caching": True, "num_gpu_blocks_override": 64}
    engine.start(Setup(model, "sync", settings))
    run = RemoteRun(engine)
    for number in range(8):
        prompt = random.randint(2, 50)
        prefix = Prefix(f"{seed}:0", random.randint(1, prompt)) if number % 2 else None
        run.apply(Add(f"{seed}:{number}", prompt, 40, prefix=prefix))
        run.apply(Step(random.randint(1, 3)))
    run.settle()
    assert not run.stopped, list(run.sightings)
    return run.call(in_engine_server.comparable)


def _comparable(one, other):
    pairs = enumerate(zip(one.tokens, other.tokens, strict=True), 1)
    return next((count for count, (a, b) in pairs if a != b), len(one.tokens))


def errors(engine, model):
    engine.patch(str(Path(__file__).with_name("rounding_weights.py")))
    exact, *rounded = (
        [call.output for seed in range(2) for call in _batch(engine, model, dtype, seed)]
        for dtype in ("float32", *_HALVES)
    )
    return {
        dtype: (
            sum(map(_comparable, outputs, exact)),
            max(map(output_isolation.greatest_shift, outputs, exact)),
        )
        for dtype, outputs in zip(_HALVES, rounded, strict=True)
    }


def trained_errors(requests=24, length=20):
    script = Path(__file__).with_name("rounding_trained.py")
    words = [python_of(_VERSION), "-P", script, _TRAINED, str(requests), str(length)]
    found = json.loads(subprocess.check_output(words, timeout=900))
    return {dtype: (requests * length, found[dtype]) for dtype in _HALVES}


def shifts(engine, model, dtype, seeds):
    """The tokens compared, the greatest shift, and the requests that would be findings."""
    compared, shift, alarms = 0, 0.0, 0
    for seed in seeds:
        for call in _batch(engine, model, dtype, seed):
            together, (alone, _) = call.output, run_alone(engine, call)
            compared += _comparable(together, alone)
            shift = max(shift, output_isolation.greatest_shift(together, alone))
            tolerance = engine.profile.tolerance
            alarms += bool(output_isolation.first_difference(together, alone, tolerance))
    return compared, shift, alarms


def _shifts_row(engine, model, dtype, tokens, batches):
    parts = []
    while sum(compared for compared, _, _ in parts) < tokens:
        seeds = range(len(parts) * batches, (len(parts) + 1) * batches)
        name = f"shifts {model} {dtype} {seeds.start}"
        parts.append(tables.part(name, shifts, engine, model, dtype, seeds))
    compared, greatest, alarms = zip(*parts, strict=True)
    tolerance = tolerance_for(f"torch.{dtype}")
    return [model, dtype, f"{sum(compared):,}", f"{max(greatest):.2g}", tolerance, sum(alarms)]


def main():
    with _engine() as gpu:
        found = {model: tables.part(f"errors {model}", errors, gpu, model) for model in PRESETS}
    found[_TRAINED] = tables.part("errors trained", trained_errors)
    with _engine() as gpu:
        shifted = [_shifts_row(gpu, model, "float32", 300, 1) for model in PRESETS]
        shifted.append(_shifts_row(gpu, "jamba", "float16", 80_000, 6))
    rows = [
        [model, dtype, tokens, f"{error:.2g}", tolerance_for(f"torch.{dtype}")]
        for dtype in _HALVES
        for model, by_type in found.items()
        for tokens, error in [by_type[dtype]]
    ]
    header = ["model", "type", "tokens"]
    tables.write(
        "rounding",
        "Rounding",
        __doc__,
        _ERRORS,
        tables.table([*header, "greatest error", "tolerance"], rows),
        _SHIFTS,
        tables.table([*header, "greatest shift", "tolerance", "false alarms"], shifted),
    )


if __name__ == "__main__":
    sys.exit(main())
