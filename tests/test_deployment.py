"""`affects`, and searches with `--config`."""

import json
from functools import partial
from pathlib import Path

import pytest

from conformance.deployment.affects import answer_for, open_bugs, unknown
from conformance.deployment.resolve import resolve
from conformance.deployment.serve_line import read_words
from conformance.findings.results import CORE_SITUATIONS
from conformance.trace.read import read_trace
from tests.faults.catalog import patch_for
from tests.harness import BEFORE_NEWEST, NEWEST, command, command_json, nightly
from tests.measure.affects import SERVED, serve_line

SECRET = "hunter2"
CONFIG = f"""HF_TOKEN={SECRET} vllm serve nemotron-h --max-model-len 256 --api-key {SECRET}
--no-enable-prefix-caching --scheduling-policy priority --spec-method ngram --spec-tokens 3"""
_NIXL = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'"""
_PUSH = _NIXL.replace("Nixl", "NixlPush")
_EVENTS = """--kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq"}'"""
_RELEASES = NEWEST, *map(nightly, BEFORE_NEWEST)


@pytest.mark.parametrize(
    ("flags", "yes", "no"),
    [
        ("llama", "forced-reset-fails-on-session", "session-resumes-past-stop-token"),
        (f"llama {_NIXL}", "pull-reads-blocks-after-lost-lease", "push-load-is-never-given-up"),
        nightly("nemotron-h", "session-resumes-past-stop-token", "resume-from-unwritten-state"),
        (f"gemma3 {_NIXL}", "whole-load-loses-window-edge", "failed-load-stays-cached-after-abort"),
        nightly(
            f"llama4 --block-size 16 {_PUSH}",
            "nixl-dies-at-chunk-end",
            "session-resumes-past-stop-token",
        ),
        nightly(f"gemma4 {_NIXL}", "whole-load-loses-window-edge", "nixl-dies-at-chunk-end"),
        (
            f"nemotron-h --enable-prefix-caching --prefix-match-unit 8 --block-size 16 {_EVENTS}",
            "reported-partial-hit-raises",
            "resume-from-unwritten-state",
        ),
    ],
)
@pytest.mark.parametrize("version", _RELEASES[:2])
def test_a_yes_is_replayed_and_a_no_names_what_is_lacking(engine_for, version, flags, yes, no):
    deployment = resolve(engine_for(version, "sim"), read_words(f"vllm serve {flags}"))
    engines = partial(engine_for, version)
    by_name = {bug: answer_for(deployment, version, engines, bug) for bug in (yes, no)}
    assert (by_name[yes].affected, by_name[no].affected) == ("yes", "no")
    assert by_name[yes].avoid and by_name[no].reason.startswith("it takes ")


@pytest.mark.vllm
@pytest.mark.parametrize("version", _RELEASES)
def test_affects_exits_with_1_and_tells_no_secret(version):
    done = command(
        "affects", "--vllm", version, "--json", "--config", f"vllm serve llama --api-key {SECRET}"
    )
    listed = json.loads(done.stdout)["bugs"]
    assert listed[0].keys() >= {"name", "affected", "reason", "title", "avoid", "impact", "source"}
    bugs = {bug["name"]: bug["affected"] for bug in listed}
    assert (done.returncode, bugs["parallel-sampling-abort-keeps-parent"]) == (1, "yes")
    assert SECRET not in done.stdout + done.stderr


@pytest.mark.parametrize("name", SERVED)
def test_a_config_alone_gives_a_served_models_caches(engine_for, name):
    deployment = resolve(engine_for(NEWEST, "sim"), read_words(serve_line(name)))
    assert deployment.preset == SERVED[name][1]
    assert deployment.sees_images == (name in ("qwen3.5", "llama-4", "gemma-3"))
    assert any("quantization is set aside" in note for note in deployment.notes) == ("fp" in name)


def test_an_answer_names_the_first_release_without_the_bug():
    assert unknown("0.5.1", "abort-never-reported", "").fixed_in == "0.5.3"
    assert unknown(NEWEST, "parallel-sampling-abort-keeps-parent", "").fixed_in is None


@pytest.mark.vllm
def test_with_no_engine_every_bug_is_unknown(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "Unheard"}')
    status, result = command_json("affects", "--vllm", NEWEST, "--config", f"vllm serve {tmp_path}")
    assert (status, len(result["bugs"])) == (3, len(open_bugs(NEWEST)))
    assert all(
        bug["affected"] == "unknown" and "Unheard" in bug["reason"] for bug in result["bugs"]
    )


@pytest.mark.nightly
@pytest.mark.vllm
def test_a_search_keeps_a_deployments_features_and_reaches_every_core_situation(tmp_path):
    flags = "--vllm", NEWEST, "--backend", "sim", "--workers", 1, "--seed", 1, "--front", "sync"
    flags += "--transitions", 6000, "--out", tmp_path / "out", "--config", CONFIG
    status, result = command_json("fuzz", *flags)
    assert (status, result["verdict"]) == (0, "passed")
    assert all(map(result["reached"].get, CORE_SITUATIONS))
    assert "prefix cache hit" not in result["reached"]
    assert not [what for what in result["reached"] if "connector" in what or "lora" in what]
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path for path in files if path.suffix == ".trace"]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.nightly
@pytest.mark.vllm
def test_a_finding_is_lifted_to_the_deployments_sizes(tmp_path):
    sizes = {"block_size": 32, "max_model_len": 8192, "max_num_seqs": 64}
    config = "vllm serve llama --hf-overrides '{\"max_position_embeddings\": 8192}' "
    config += " ".join(f"--{name}={size}" for name, size in sizes.items())
    flags = "--vllm", NEWEST, "--backend", "sim", "--workers", 1, "--seed", 1, "--front", "sync"
    flags += "--transitions", 300, "--out", tmp_path, "--config", config
    status, result = command_json("fuzz", *flags, patch=patch_for("abort-keeps-blocks"))
    finding = next(each for each in result["findings"] if not each["known"])
    assert (status, finding["impact"]["deployed_sizes"]) == (1, True)
    assert sizes.items() <= read_trace(Path(finding["trace"])).engine.items()
