"""Each planted fault of `slot-count`, `finished-id-delivery` and `single-free` is put into a real
`vllm serve` under `watch`, with the default checks. The server has the model and the features of
that fault's stored trace, and a small pool. It gets 400 requests from the `openai` client, with
streams and hang-ups: 120 on `cpu`, and 2,000 with images, inside which few hang-ups land. Where
they land differs from run to run. A fault is caught if `watch` reports a new finding. The
operations are those of the shortest trace among the findings that replayed, after 20 seconds' work
on shrinking each. The checks and this traffic were tuned on these faults.
"""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from conformance.trace.read import read_trace
from tests.faults import stored
from tests.faults.catalog import patch_for
from tests.harness import NEWEST, python_of
from tests.measure import parts, tables
from tests.watched import servers

_CORE = ("slot-count", "finished-id-delivery", "single-free")
_MOST_OPERATIONS = 15
OUT_OF_REACH = {
    "kept-blocks-are-freed-at-once": "it takes a second engine, to send blocks to",
    "sent-blocks-are-never-freed": "it takes a second engine, to send blocks to",
    "removed-adapter-keeps-its-slot": "it takes an operator's removal of an adapter",
    "report 42571": "it takes an operator's reset of the prefix cache",
}
_FOR_IMAGES = "{% for m in messages %}{{ m.content }}{% endfor %}"


def _traces():
    traces = {name: read_trace(stored.path_of(name, NEWEST)) for name in stored.faults_of(NEWEST)}
    return {n: each for n, each in traces.items() if each.expect and each.expect.invariant in _CORE}


def _flags(trace, folder):
    """The server's, and the client's."""
    engine, client = trace.engine, []
    flags = f"{servers.SMALL} --enable-prefix-caching"
    flags += f" --num-gpu-blocks-override={40 if trace.model == 'llama' else 80}"
    flags += " --no-async-scheduling" * (engine.get("async_scheduling") is False)
    flags += " --tensor-parallel-size=2" * (engine.get("tensor_parallel_size", 1) > 1)
    if engine.keys() & {"kv_offloading_size", "kv_transfer_config"}:
        flags += " --kv-offloading-size=0.01"
    if engine.get("enable_lora"):
        subprocess.run([python_of(NEWEST), servers.PROGRAMS / "adapters.py", folder], check=True)
        flags += (
            f" --enable-lora --max-cpu-loras=2 --lora-modules one={folder}/one two={folder}/two"
        )
        client += ["--adapters", "one", "two"]
    if trace.model == "qwen3.5":
        (template := Path(folder, "chat.jinja")).write_text(_FOR_IMAGES)
        flags += f" --chat-template={template} --chat-template-content-format=string"
        flags += " --encoder-cache-size=16" * ("encoder_cache_size" in engine)
        # So that a hang-up can land inside an image.
        flags += " --long-prefill-token-threshold=1"
        client += ["--chat=0.7", "--images"]
    return flags, client


def _watch(name):
    trace = _traces()[name]
    model, backend = trace.model.replace("jamba", "nemotron-h"), stored.backend_for(name, trace)
    with TemporaryDirectory() as folder:
        flags, client = _flags(trace, folder)
        options = {"backend": backend, "patch": patch_for(name)}
        own = "--shrink-time=20s", "--replay-later"
        with servers.serving(Path(folder, "out"), model, flags, *own, **options) as server:
            requests = 120 if backend == "cpu" else 2000 if "--images" in client else 400
            outcomes = server.send(requests, "--seconds=40", *client)
            return server.stop()[1] | {"outcomes": outcomes}


def main():
    folder = parts.folder_as_asked("watch-faults")
    jobs = [(name,) for name in _traces() if name not in OUT_OF_REACH]
    rows, caught, short = [], 0, 0
    for (name,), result in parts.on_all_cores(folder, _watch, jobs).items():
        new = [each for each in result["findings"] if not each["known"]]
        lengths = [each["ops"] for each in new if not each["confirmation"]]
        caught += bool(new)
        short += any(length <= _MOST_OPERATIONS for length in lengths)
        seen = sorted(new, key=lambda each: each["seen"])  # which begins with its time
        first = f"{seen[0]['invariant']}: {seen[0]['kind']}" if new else "missed"
        rows.append([f"`{name}`", result["backend"], first, min(lengths, default="no replay")])
    tables.write(
        "watch-faults",
        "Planted faults under `watch`",
        __doc__,
        f"Of {len(jobs)} faults, {caught} were caught, and {short} "
        f"({100 * short / len(jobs):.0f}%) replayed and shrank to at most {_MOST_OPERATIONS} "
        "operations.",
        tables.table(["fault", "backend", "first finding", "operations"], rows),
        "These were left out.",
        tables.table(["fault", "why"], [[f"`{n}`", why] for n, why in OUT_OF_REACH.items()]),
    )


if __name__ == "__main__":
    main()
