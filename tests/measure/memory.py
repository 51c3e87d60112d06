"""How much memory `replay` takes, for a trace file and for traces at the format's limits."""

import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from conformance.backends.models import engine_args
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Step
from conformance.trace.read import MAX_LENGTH, MAX_OPERATIONS, MAX_PROMPT_TOKENS
from conformance.trace.write import dumps
from tests.harness import COMMAND
from tests.measure.costs import VERSION

_MODEL = "nemotron-h"


def of_replay(path):
    """Peak megabytes of the command and of all its processes together, and seconds."""
    path = Path(path).absolute()
    words = [*COMMAND, "replay", path, f"--vllm={VERSION}", "--backend=sim", "--json"]
    began, own, together = time.monotonic(), 0, 0
    with tempfile.TemporaryFile() as result:
        command = psutil.Popen(words, cwd=path.parent, stdout=result, stderr=subprocess.DEVNULL)
        while command.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                status = Path(f"/proc/{command.pid}/status").read_text()
                own = int(status.partition("VmHWM:")[2].split()[0]) * 1024
                family = [command, *command.children(recursive=True)]
                together = max(together, sum(map(_unreclaimable, family)))
            time.sleep(0.2)
        result.seek(0)
        assert (command.returncode, json.load(result)["findings"]) == (0, []), path
    return own / 1e6, together / 1e6, time.monotonic() - began


def _unreclaimable(process):
    """What a cap counts for good. The kernel drops the pages of libraries, and reads them again."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    own = (line.split()[1] for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))
    return 1024 * sum(map(int, own))


def at_the_limits():
    with tempfile.TemporaryDirectory() as name:
        folder, found = Path(name), {}
        config = json.loads(Path(engine_args(_MODEL)["model"], "config.json").read_text())
        config["max_position_embeddings"] = 2 * MAX_LENGTH
        (folder / "config.json").write_text(json.dumps(config))
        for title, trace in _largest(name).items():
            (folder / "trace.toml").write_text(dumps(trace))
            found[title] = of_replay(folder / "trace.toml")
        return found


def _largest(long_model):
    each, longest = MAX_PROMPT_TOKENS // MAX_OPERATIONS, MAX_PROMPT_TOKENS // MAX_LENGTH

    def trace(length, batch, *ops):
        # vLLM's runner takes four bytes for each position of each row, whatever the trace is.
        sizes = {"max_model_len": length + 8, "max_num_seqs": batch, "block_size": 528}
        pool = {"max_num_batched_tokens": 8192, "num_gpu_blocks_override": 4000}
        return Trace(ops, sizes | pool, long_model)

    return {
        f"{MAX_OPERATIONS:,} requests of {each} tokens, all at once": trace(
            8192, 256, Add("a", each, 2, count=MAX_OPERATIONS)
        ),
        f"{longest} requests of {MAX_LENGTH:,} tokens": trace(
            MAX_LENGTH, longest, Add("a", MAX_LENGTH, 2, count=longest)
        ),
        f"one request that decodes for {MAX_OPERATIONS - 1:,} steps": trace(
            MAX_OPERATIONS, 256, Add("a", 5, MAX_OPERATIONS - 1), Step(MAX_OPERATIONS - 1)
        ),
    }
