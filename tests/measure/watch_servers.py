"""Each row is one stock `vllm serve` under `watch`, on loopback. It gets mixed traffic from the
`openai` client (shared prefixes, salts, `n`, stop tokens and strings, logprobs, streams, hang-ups
and time-outs), and then requests from `vllm bench serve`. A marker is in the API key, the salts and
the prompts that are text, and is then looked for in all that `watch` wrote or printed.

The operator pauses, sleeps and resets the caches meanwhile, and some of that run's requests have
beams, grammars, priorities or a shared ID. Those that failed were refused during a pause, combined
fields that vLLM refuses, or had a grammar that `sim`'s made-up tokens break.
"""

import os
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from conformance.backends import models
from conformance.process.supervisor.environment import PRIVATE
from conformance.trace.model import PRESETS
from tests.harness import BEFORE_NEWEST, NEWEST, python_of
from tests.measure import parts, tables
from tests.watched import servers

_TIGHT = f"{servers.SMALL} --enable-prefix-caching --num-gpu-blocks-override=90"
_WIDE = "--max-model-len=1024 --max-num-seqs=256 --num-gpu-blocks-override=3000"
_NGRAM = '{"method":"ngram","num_speculative_tokens":2,"prompt_lookup_max":2}'
_HUB = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MANY = "--users=160", "--prompt=400", "--answer=48"
_PRIORITY = f"{_TIGHT} --scheduling-policy=priority"
_OPERATED = "--operator", "--rare=0.3", "--users=24"
_RUST = {"VLLM_USE_RUST_FRONTEND": "1"}
# Each one's backend, model and flags, and its requests from the client and from the benchmark.
_RUNS = {
    "a wide batch": ("sim", "llama", _WIDE, 6000, 6000, _MANY),
    "a wide batch, full checks": ("sim", "nemotron-h", _WIDE, 4000, 4000, _MANY),
    "a tight pool, full checks": ("sim", "nemotron-h", _TIGHT, 4000, 2000, ()),
    "offloading, full checks": (
        "sim",
        "gemma3",
        f"{_TIGHT} --kv-offloading-size=0.01",
        4000,
        2000,
        (),
    ),
    "tensor parallelism": ("sim", "qwen3-next", f"{_TIGHT} -tp=2", 2000, 2000, ()),
    "pipeline stages, full checks": ("sim", "llama4", f"{_TIGHT} -pp=2", 1500, 1000, ()),
    "speculation, full checks": (
        "sim",
        "llama",
        f"{_TIGHT} --speculative-config={_NGRAM}",
        2500,
        2000,
        (),
    ),
    "an operator, full checks": ("sim", "nemotron-h", _PRIORITY, 1500, 500, _OPERATED),
    "embeddings": ("sim", "llama", f"{_TIGHT} --runner=pooling", 1000, 0, ("--embeddings",)),
    "two API servers": ("sim", "llama", f"{_WIDE} --api-server-count=2", 1500, 1500, ()),
    "the Rust front end": ("sim", _HUB, _WIDE, 1500, 2000, ("--chat=0.5",)),
    "the release before": ("sim", "nemotron-h", _TIGHT, 1500, 1000, ()),
    "the real runner, full checks": (
        "cpu",
        "nemotron-h",
        f"{_TIGHT} --kv-offloading-size=0.01",
        400,
        200,
        (),
    ),
    "real weights": ("cpu", _HUB, "--max-model-len=256", 60, 30, ("--chat=0.5", "--answer=8")),
}


def _bench(server, model, requests):
    """How many it had answered."""
    tokenizer = models.engine_args(model, True)["tokenizer"] if model in PRESETS else model
    words = [python_of(NEWEST).with_name("vllm"), "bench", "serve", f"--base-url={server.url}"]
    words += [f"--model={model}", f"--tokenizer={tokenizer}", f"--num-prompts={requests}"]
    words += ["--dataset-name=random", "--random-input-len=16", "--random-output-len=8"]
    words += ["--random-prefix-len=8", "--random-range-ratio=0.5", "--max-concurrency=96"]
    variables = PRIVATE | {"OPENAI_API_KEY": servers.MARKER, "VLLM_TARGET_DEVICE": "cpu"}
    done = subprocess.run(
        [*words, "--disable-tqdm"], env=os.environ | variables, capture_output=True, text=True
    )
    answered = re.search(r"Successful requests: +(\d+)", done.stdout)
    assert answered, done.stdout[-2000:] + done.stderr[-2000:]
    return int(answered[1])


def _run(name):
    backend, model, flags, sent, benched, client = _RUNS[name]
    options = {"backend": backend, "env": _RUST if "Rust" in name else {}}
    options["env"] = options["env"] | {"VLLM_SERVER_DEV_MODE": str(int("--operator" in client))}
    options["version"] = BEFORE_NEWEST[0] if "before" in name else NEWEST
    own = (
        "--shrink-time=10s",
        "--replay-later",
        f"--checks={'full' if 'full' in name else 'sampled'}",
    )
    with (
        TemporaryDirectory() as folder,
        servers.serving(Path(folder, "out"), model, flags, *own, **options) as server,
    ):
        outcomes = server.send(sent, *client) | {
            "benched": benched and _bench(server, model, benched)
        }
        has_marker = servers.has_marker(server)
        _, result = server.stop()
        return result | {"outcomes": outcomes, "marker": has_marker or servers.has_marker(server)}


def main():
    folder = parts.folder_as_asked("watch-servers")
    rows, total, found = [], 0, []
    for (name,), result in parts.on_all_cores(folder, _run, [(n,) for n in _RUNS]).items():
        kinds = ("answered", "hung up", "failed", "benched")
        counts = [result["outcomes"].get(each, 0) for each in kinds]
        total += sum(counts) - counts[2]
        numbers = (f"{each:,}" for each in (*counts, result["transitions"]))
        engine = f"{result['vllm']}, `{result['backend']}`, `{result['model']}`"
        rows.append(
            [name, engine, *numbers, result["verdict"], "yes" if result["marker"] else "no"]
        )
        found += [[name, f["seen"], f["known_as"] or "new"] for f in result["findings"]]
    header = ["run", "engine", "answered", "hung up", "failed", "from the benchmark"]
    tables.write(
        "watch-servers",
        "Stock servers under `watch`",
        __doc__,
        f"In all, {total:,} requests were answered or hung up on. Findings: {len(found)}.",
        tables.table([*header, "transitions", "verdict", "marker found"], rows),
        *([tables.table(["run", "finding", "is"], found)] if found else []),
    )


if __name__ == "__main__":
    main()
