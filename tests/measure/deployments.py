"""`affects`, `fuzz --config` and logs of requests, on vLLM 0.36.0. Times are by the clock and
include loading vLLM. The cores were shared with work of a lower priority.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import psutil

from conformance.deployment import affects
from conformance.deployment.resolve import resolve
from conformance.deployment.serve_line import read_words
from conformance.drive.served import BLOCK
from conformance.findings.results import CORE_SITUATIONS
from conformance.search.search import Plan, Search
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import connector_in
from conformance.trace.read import read_trace
from tests.faults.catalog import patch_for
from tests.harness import NEWEST, command_json, engine_on, known_on
from tests.measure import tables
from tests.processes import running

VERSION, TRANSITIONS, FAULT = NEWEST, 5000, "evicted-block-stays-cached"
_ON_SIM = (f"--vllm={VERSION}", "--backend=sim")
_TRANSFER = """--kv-transfer-config '{{"kv_connector": "{}", "kv_role": "kv_both"}}'""".format
_DRAFTS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
CONFIGS = (
    "llama",
    "llama --scheduling-policy priority --enable-lora",
    f"llama {_TRANSFER('NixlPushConnector')}",
    f"gemma3 {_TRANSFER('NixlConnector')}",
    "gemma3 --kv-offloading-size 0.01",
    "nemotron-h --scheduling-policy priority --prefix-match-unit 8",
    "nemotron-h --no-enable-prefix-caching --no-async-scheduling",
    f"mamba2 --speculative-config '{json.dumps(_DRAFTS)}'",
    "qwen3.5 --no-enable-chunked-prefill",
)
_CHECK = f"""Each "yes" is a replay. Each "no" is checked in two ways. A fixture of the bug, and
traces like it, are replayed with the configuration's features. And a search of {TRANSITIONS:,}
transitions on `sim` with those features must not meet the bug. "Met, and unknown" lists what
that search met and `affects` did not confirm."""


def _timed(*arguments, **options):
    began = time.monotonic()
    _, result = command_json(*arguments, **options)
    return result, round(time.monotonic() - began)


def _as_deployed(fixture, deployment):
    """Without a connector of its own that the deployment lacks."""
    if connector_in(fixture.engine) in deployment.traits:
        return fixture
    settings = {key: fixture.engine[key] for key in fixture.engine if key != "kv_transfer_config"}
    return replace(fixture, engine=settings)


def _checked(config, engines):
    result, seconds = _timed("affects", f"--vllm={VERSION}", "--config", config)
    said = {bug["name"]: bug["affected"] for bug in result["bugs"]}
    deployment = resolve(engines["sim"], read_words(config))
    shown = {
        name
        for name, fixtures in affects.open_bugs(VERSION).items()
        for each in fixtures[:1] * (said[name] == "no")
        if affects.shows(deployment, VERSION, engines.get, name, _as_deployed(each, deployment))
    }
    pinned = {"block_size": BLOCK} | deployment.features
    plan = Plan(deployment.preset, 3600, 1, pinned, "sync", known_on(VERSION), 0)
    plan = replace(plan, transitions=TRANSITIONS, deployed_sizes=deployment.sizes)
    found = Search(engines["sim"], plan).run().findings
    met = {
        shipped_fixtures()[each.known_as].expect.same_bug_as or each.known_as
        for each in found
        if each.known_as and each.checked
    }
    wrong = sorted(name for name in shown | met if said[name] == "no")
    unsure = sorted(name for name in met if said[name] == "unknown")
    return seconds, said, wrong, unsure


def _searched(config):
    with tempfile.TemporaryDirectory() as out:
        flags = ("--time=10s", "--workers=1", "--seed=1", f"--out={out}", "--config", config)
        result, seconds = _timed("fuzz", *_ON_SIM, *flags)
    return sum(bool(result["reached"][each]) for each in CORE_SITUATIONS), seconds


def _served(log, config):
    """The result, and megabytes by the second."""
    samples = []
    with tempfile.TemporaryDirectory() as out:
        flags = ("--config", config, "--json", f"--out={out}")
        with running("replay", log, *_ON_SIM, *flags, log=Path(out, "log")) as replay:
            while replay.process.poll() is None:
                try:
                    family = psutil.Process(replay.process.pid).children(recursive=True)
                    samples.append(sum(each.memory_full_info().pss for each in family) / 1e6)
                except psutil.Error:
                    continue
                time.sleep(1)
            printed = replay.output
    return json.loads(printed[printed.index("\n{") :]), samples


def _planted(log):
    with tempfile.TemporaryDirectory() as out:
        flags = ("--model=llama", "--pool=1", f"--out={out}")
        result, seconds = _timed("replay", log, *_ON_SIM, *flags, patch=patch_for(FAULT))
        lengths = [len(read_trace(path).ops) for path in Path(out).glob("*.toml")]
    return [each["invariant"] for each in result["findings"]], lengths, seconds


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("config", help="a `vllm serve` YAML file whose model takes the log")
    parser.add_argument("log", type=Path, help="of requests, in Mooncake's format")
    parser.add_argument("--resume", action="store_true")
    given = parser.parse_args()
    rows = []
    with engine_on(VERSION, "sim") as sim, engine_on(VERSION, "cpu") as cpu:
        for number, words in enumerate((None, *CONFIGS)):
            config = f"vllm serve {words}" if words else given.config
            engines = {"sim": sim, "cpu": cpu}
            seconds, said, *doubts = tables.part(f"config {number}", _checked, config, engines)
            counts = map(Counter(said.values()).__getitem__, ("yes", "unknown", "no"))
            name = f"`{words}`" if words else "the YAML file"
            rows.append([name, seconds, *counts, *(", ".join(each) or "none" for each in doubts)])
    reached, took = tables.part("config search", _searched, given.config)
    result, samples = tables.part("config log", _served, given.log, given.config)
    invariants, lengths, seconds = tables.part("config fault", _planted, given.log)
    requests, third = len(given.log.read_text().strip().split("\n")), len(samples) // 3
    header = ["configuration", "seconds", "yes", "unknown", "no", 'wrong "no"', "met, and unknown"]
    tables.write(
        "deployments",
        "Deployments",
        __doc__,
        "## `affects`",
        _CHECK,
        tables.table(header, rows),
        "## `fuzz --config`",
        f"With the YAML file, 10 s of search on one shard of `sim` reached {reached} of the "
        f"{len(CORE_SITUATIONS)} core situations. The command took {took} s.",
        "## Real traffic",
        f"A log of {requests:,} requests, replayed with the YAML file on `sim`, took "
        f"{result['transitions']:,} transitions and gave {len(result['findings'])} findings. The "
        f"engine's processes had at most {max(samples[third : 2 * third]):,.0f} MB in the second "
        f"third of the run, and {max(samples[2 * third :]):,.0f} MB in the last.",
        f"With the planted fault `{FAULT}`, on `llama` with `--pool 1`, the same log gave "
        f"{', '.join(f'`{each}`' for each in invariants) or 'no finding'}, shrunk to "
        f"{', '.join(map(str, lengths))} operations. That took {seconds} s.",
    )


if __name__ == "__main__":
    main()
