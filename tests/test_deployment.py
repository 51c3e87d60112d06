"""`--config`, `affects`, and logs of requests."""

import json
from functools import partial
from pathlib import Path

import pytest

from conformance.deployment.affects import answer_for
from conformance.deployment.resolve import resolve
from conformance.deployment.words import read_words
from conformance.findings.results import CORE_SITUATIONS
from conformance.trace import workload
from conformance.trace.errors import BadInput
from conformance.trace.ops import Abort, Add, Step
from conformance.trace.read import read_trace
from tests.faults.catalog import patch_for
from tests.harness import command, command_json

VERSION, SECRET = "0.35.0", "hunter2"
CLEAN = """model: nemotron-h
max-model-len: 256
enable-prefix-caching: false
scheduling-policy: priority
speculative-config:
  method: ngram
  num_speculative_tokens: 3
  prompt_lookup_max: 2
"""
TYPED = f"""# as typed
model: " nemotron-h"
max_model_len: "256"
Enable_Prefix_Caching: "False"
scheduling_policy: priority
speculative_config: '{{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}}'
port: 8000
api-key: {SECRET}
hf-token: {SECRET}
trust-remote-code: false
"""
COMMAND = (
    "vllm serve nemotron-h --max_model_len=256 --no-enable-prefix-caching \\\n"
    f"  --scheduling-policy priority --api-key {SECRET} --speculative-config "
    """'{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}'"""
)


def saved(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "serve.yaml").write_text(text, encoding)
    return str(path)


def test_every_way_to_write_a_configuration_means_the_same(engine_for, tmp_path):
    engine = engine_for(VERSION, "sim")
    clean = resolve(engine, read_words(saved(tmp_path, CLEAN)))
    assert clean.features["enable_prefix_caching"] is False
    assert clean.features["enable_chunked_prefill"] is True
    for words in (
        read_words(saved(tmp_path, TYPED.replace("\n", "\r\n"), "utf-8-sig")),
        read_words(saved(tmp_path, TYPED, "utf-16")),
        read_words(COMMAND),
        read_words(f"vllm serve --config {saved(tmp_path, CLEAN)}"),
    ):
        same = resolve(engine, words)
        assert (same.settings, same.features) == (clean.settings, clean.features)
        assert SECRET not in repr(same)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (f"model: llama\napi-kye: {SECRET}", "--api-key"),
        (f"model: llama\nmax-num-seqs: {SECRET}", "--max-num-seqs"),
        (f"model: llama\napi-key: '{SECRET}\nport: [", "not valid YAML"),
        ("port: 1", "names no model"),
        ("- a list", "expected lines"),
    ],
)
def test_a_bad_configuration_is_named_and_no_value_repeated(engine_for, tmp_path, text, says):
    with pytest.raises(BadInput, match=says) as error:
        resolve(engine_for(VERSION, "sim"), read_words(saved(tmp_path, text)))
    assert SECRET not in str(error.value)


_NIXL = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'"""
_EVENTS = """--kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq"}'"""


def test_a_deployments_cache_events_are_published_nowhere(engine_for):
    deployment = resolve(engine_for(VERSION, "sim"), read_words(f"vllm serve llama {_EVENTS}"))
    for settings in (deployment.settings, deployment.features):
        assert settings["kv_events_config"] == {"enable_kv_cache_events": True, "publisher": "null"}


@pytest.mark.parametrize(
    ("flags", "yes", "no"),
    [
        ("llama", "forced-reset-fails-on-session", "session-resumes-past-stop-token"),
        (f"llama {_NIXL}", "pull-reads-blocks-after-lost-lease", "push-load-is-never-given-up"),
        ("nemotron-h", "session-resumes-past-stop-token", "resume-from-unwritten-state"),
        (f"gemma3 {_NIXL}", "whole-load-loses-window-edge", "failed-sync-load-is-not-taken-back"),
        (
            f"llama4 --block-size 16 {_NIXL}",
            "nixl-dies-at-chunk-end",
            "offload-reset-stores-stale-window",
        ),
        (f"gemma4 {_NIXL}", "whole-load-loses-window-edge", "nixl-dies-at-chunk-end"),
        (
            f"nemotron-h --enable-prefix-caching --prefix-match-unit 8 --block-size 16 {_EVENTS}",
            "reported-partial-hit-raises",
            "resume-from-unwritten-state",
        ),
    ],
)
def test_a_yes_is_replayed_and_a_no_names_what_is_lacking(engine_for, flags, yes, no):
    deployment = resolve(engine_for(VERSION, "sim"), read_words(f"vllm serve {flags}"))
    engines = partial(engine_for, VERSION)
    by_name = {bug: answer_for(deployment, VERSION, engines, bug) for bug in (yes, no)}
    assert (by_name[yes].affected, by_name[no].affected) == ("yes", "no")
    assert by_name[yes].avoid and by_name[no].reason.startswith("it takes ")


@pytest.mark.vllm
def test_affects_exits_with_1_and_tells_no_secret():
    done = command(
        "affects", "--vllm", VERSION, "--json", "--config", f"vllm serve llama --api-key {SECRET}"
    )
    bugs = {bug["name"]: bug["affected"] for bug in json.loads(done.stdout)["bugs"]}
    assert (done.returncode, bugs["parallel-sampling-abort-keeps-parent"]) == (1, "yes")
    assert SECRET not in done.stdout + done.stderr


@pytest.mark.vllm
def test_a_search_keeps_a_deployments_features_and_reaches_every_core_situation(tmp_path):
    flags = "--vllm", VERSION, "--backend", "sim", "--workers", 1, "--seed", 1, "--front", "sync"
    flags += "--transitions", 6000, "--out", tmp_path / "out", "--config", saved(tmp_path, TYPED)
    status, result = command_json("fuzz", *flags)
    assert (status, result["verdict"]) == (0, "passed")
    assert all(map(result["reached"].get, CORE_SITUATIONS))
    assert "prefix cache hit" not in result["reached"]
    assert not [what for what in result["reached"] if "connector" in what or "lora" in what]
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path for path in files if path.suffix == ".trace"]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.vllm
def test_a_finding_is_lifted_to_the_deployments_sizes(tmp_path):
    sizes = {"block_size": 32, "max_model_len": 8192, "max_num_seqs": 64}
    config = "vllm serve llama --hf-overrides '{\"max_position_embeddings\": 8192}' "
    config += " ".join(f"--{name}={size}" for name, size in sizes.items())
    flags = "--vllm", VERSION, "--backend", "sim", "--workers", 1, "--seed", 1, "--front", "sync"
    flags += "--transitions", 300, "--out", tmp_path, "--config", config
    status, result = command_json("fuzz", *flags, patch=patch_for("abort-keeps-blocks"))
    finding = next(each for each in result["findings"] if not each["known"])
    assert (status, finding["impact"]["deployed_sizes"]) == (1, True)
    assert sizes.items() <= read_trace(Path(finding["trace"])).engine.items()


def line(timestamp, prompt, answer, *ids):
    keys = "timestamp", "input_length", "output_length", "hash_ids"
    return json.dumps(dict(zip(keys, (timestamp, prompt, answer, ids), strict=True)))


LINES = line(0, 600, 4, 0, 1), line(90, 1100, 0, 0, 2, 3), line(95.5, 10, 9, 4)


def test_a_log_becomes_operations_however_it_was_saved(tmp_path):
    (clean := tmp_path / "clean.jsonl").write_text("\n".join(LINES))
    (typed := tmp_path / "typed.jsonl").write_text("\r\n\r\n".join(LINES) + "\r\n", "utf-8-sig")
    first, step, second, third = workload.operations(clean, 0, 0)
    assert (step, second) == (Step(3), Add("r2_", 1100, 1, hash_ids=(0, 2, 3)))
    assert first.own_tokens()[:512] == second.own_tokens()[:512] != third.own_tokens()
    assert first.own_tokens()[512:] != second.own_tokens()[512:600]
    assert workload.longest_request(typed) == workload.longest_request(clean) == 1101
    assert list(workload.operations(typed, 1, 5)) == (
        aborted := list(workload.operations(clean, 1, 5))
    )
    assert sum(isinstance(op, Abort) for op in aborted) == 3


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        ("{", "not valid JSON"),
        ("[]", "a table"),
        (line(1, 0, 1), "input_length"),
        ("{}", "missing"),
    ],
)
def test_a_bad_line_is_refused_with_its_number_before_any_engine(tmp_path, bad, says):
    (path := tmp_path / "log.jsonl").write_text(f"{LINES[0]}\n\n{bad}\n")
    done = command("replay", path, "--vllm", VERSION)
    assert (done.returncode, "line 3" in done.stderr, says in done.stderr) == (2, True, True)


@pytest.mark.vllm
@pytest.mark.parametrize("change", ["", "hit-takes-no-reference"])
def test_a_fault_in_real_traffic_shrinks_to_a_trace(tmp_path, change):
    lines = (line(40 * i, 700 + 37 * i, 20, 0, 1 + i % 3, 9 + i, 99 + i) for i in range(30))
    (path := tmp_path / "log.jsonl").write_text("\n".join(lines))
    flags = "--vllm", VERSION, "--backend", "sim", "--model", "llama", "--out", tmp_path / "out"
    flags += "--aborts", 0.2, "--pool", 2
    status, result = command_json("replay", path, *flags, patch=patch_for(change))
    assert status == bool(change)
    if change:
        trace = read_trace(next((tmp_path / "out").glob("*.toml")))
        assert len(trace.ops) <= 10 and trace.engine["max_model_len"] <= 1024
    else:
        assert result["reached"]["prefix cache hit"] and result["reached"]["abort: decoding"]
