"""`affects` on the newest release, for six configs that have the shapes and sizes of models that
people serve. Each is a `config.json` in `tests/cases/served/`, with no weights and no tokenizer.
The time is by the clock, for the whole command, with nothing else running.
"""

import time
from collections import Counter
from pathlib import Path

from tests.harness import NEWEST, command_json
from tests.measure import parts, tables

# Each one's flags, and the preset that stands for it.
SERVED = {
    "deepseek-v3-fp8": ("--trust-remote-code -tp 8 --kv-cache-dtype fp8", "deepseek-v3"),
    "gpt-oss-mxfp4": ("--async-scheduling", "gemma3"),
    "qwen3.5": ("--dtype bfloat16", "qwen3.5"),
    "llama-4": ("-tp 8 --max-model-len 1M", "llama4"),
    "gemma-3": ("--dtype auto", "gemma3"),
    "nemotron-h": ("--trust-remote-code --dtype half", "nemotron-h"),
}


def serve_line(name):
    return f"vllm serve {Path(__file__).parents[1] / 'cases/served' / name} {SERVED[name][0]}"


def _row(name):
    began = time.monotonic()
    _, result = command_json("affects", f"--vllm={NEWEST}", f"--config={serve_line(name)}")
    answers = Counter(bug["affected"] for bug in result["bugs"])
    counts = (answers[each] for each in ("yes", "unknown", "no"))
    return [name, f"`{SERVED[name][0]}`", *counts, round(time.monotonic() - began)]


def main():
    folder = parts.folder_as_asked("affects")
    rows = [parts.kept(folder / f"{name}.json", _row, name) for name in SERVED]
    header = ["shaped like", "flags", "yes", "unknown", "no", "seconds"]
    tables.write("affects", "Answers for served models", __doc__, tables.table(header, rows))


if __name__ == "__main__":
    main()
