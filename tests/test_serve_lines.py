"""`--config`: a serve line means what it means to vLLM, and none of its secrets is repeated."""

import json
import shlex

import pytest

from conformance.backends.models import engine_args
from conformance.deployment.affects import answer_for
from conformance.deployment.resolve import resolve
from conformance.deployment.serve_line import read_words
from conformance.errors import BadInput, EngineError
from tests.harness import BEFORE_NEWEST, NEWEST, nightly

SECRET = "hunter2"
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
CLEAN = """model: gemma3
max-model-len: 256
no-enable-prefix-caching: true
scheduling-policy: priority
speculative-config:
  method: ngram
  num_speculative_tokens: 3
"""
TYPED = f"""# as typed
model: " gemma3"
max_model_len: "256"
No_Enable_Prefix_Caching: "True"
scheduling_policy: priority
speculative_config: '{json.dumps(DRAFTS)}'
port: 8000
api-key: {SECRET}
hf-token: {SECRET}
trust-remote-code: false
"""
DOTTED = CLEAN.replace("speculative-config:\n", "").replace("  ", "speculative-config.")
FLAGS = "--max_model_len=256 --no-enable-prefix-caching --scheduling-policy priority "
FLAGS += f"--api-key {SECRET} --speculative-config '{json.dumps(DRAFTS)}'"
WORDS = ["gemma3", *shlex.split(FLAGS)]
SHORT = "--max-model-l 0.256k --no-enable-prefix-c --scheduling-pol priority"


@pytest.fixture(params=[NEWEST, *map(nightly, BEFORE_NEWEST)])
def engine(request, engine_for):
    return engine_for(request.param, "sim")


def saved(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "serve.yaml").write_text(text, encoding)
    return str(path)


def served(engine, flags):
    return resolve(engine, read_words(f"vllm serve {flags}"))


def transfer(name, **options):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": options}


def connector(name, **options):
    return f"--kv-transfer-config '{json.dumps(transfer(name, **options))}'"


class Replayed(Exception):
    pass


def answer(engine, deployment, bug):
    """Without a replay, which can only turn "unknown" into "yes"."""

    def no_engine(_):
        raise Replayed

    try:
        return answer_for(deployment, engine.build.version, no_engine, bug).affected
    except Replayed:
        return "tried"


@pytest.mark.parametrize(
    "pasted",
    [
        f"HF_TOKEN={SECRET} vllm serve gemma3 {FLAGS}",
        f"export HF_TOKEN={SECRET} && exec /opt/bin/vllm serve gemma3 {FLAGS} > log 2>&1 &",
        f"vllm serve gemma3 \\\r\n  {FLAGS} # production",
        f"docker run -e HF_TOKEN={SECRET} -p 80:8000 vllm/vllm-openai:latest gemma3 {FLAGS}",
        json.dumps(["vllm", "serve", *WORDS]),
        json.dumps(["sh", "-c", f"vllm serve gemma3 {FLAGS}"]),
        f"command: [vllm, serve]\nargs: {json.dumps(WORDS)}",
    ],
)
def test_the_words_are_found_in_what_was_pasted(pasted, tmp_path):
    for given in (pasted, saved(tmp_path, pasted)):
        line = read_words(given)
        assert line.words == ("serve", *WORDS)
        assert SECRET not in repr(line)


@pytest.mark.parametrize(
    ("pasted", "says"),
    [
        (f"HF_TOKEN={SECRET} sglang gemma3", "vllm serve"),
        (f'["serve.sh", "{SECRET}"]', "vllm serve"),
        (f'["vllm", "serve", "{SECRET}', "not valid YAML"),
        (f"vllm serve gemma3 --api-key '{SECRET}", "not closed"),
        (f"vllm serve $MODEL --api-key {SECRET}", "shell variable"),
        (f"vllm serve a --api-key {SECRET} & vllm serve b", "several servers"),
        (f"vllm serve a --config {SECRET}", "cannot be read"),
        (SECRET, "a file that exists"),
    ],
)
def test_what_holds_no_server_is_refused_and_not_repeated(pasted, says):
    with pytest.raises(BadInput, match=says) as error:
        read_words(pasted)
    assert SECRET not in str(error.value)


def test_every_way_to_write_a_configuration_means_the_same(engine, tmp_path):
    clean = resolve(engine, read_words(saved(tmp_path, CLEAN)))
    assert clean.settings == {
        "enable_chunked_prefill": True,
        "enable_prefix_caching": False,
        "max_model_len": 256,
        "scheduling_policy": "priority",
        "speculative_config": DRAFTS,
    }
    overridden = CLEAN.replace("priority", "fcfs")
    for line in (
        read_words(saved(tmp_path, TYPED.replace("\n", "\r\n"), "utf-8-sig")),
        read_words(saved(tmp_path, TYPED, "utf-16")),
        read_words(saved(tmp_path, DOTTED)),
        read_words(f"vllm serve gemma3 {FLAGS}"),
        read_words(f"python -m vllm.entrypoints.openai.api_server --model gemma3 {FLAGS}"),
        read_words(f"vllm serve gemma3 {SHORT} --spec-method ngram --spec-tokens 3"),
        read_words(f"vllm serve --config {saved(tmp_path, overridden)} {SHORT}"),
    ):
        same = resolve(engine, line)
        assert (same.settings, same.features) == (clean.settings, clean.features)
        assert SECRET not in repr(same)


_OFFLOADER = transfer("OffloadingConnector", cpu_bytes_to_use=2**20)
_INSIDE = [transfer("NixlConnector"), transfer("MultiConnector", connectors=[_OFFLOADER])]


@pytest.mark.parametrize(
    ("flags", "bug"),
    [
        ("--spec-method ngram --spec-tokens 2", "session-stalls-on-draft-blocks"),
        ("--convert embed", "aborting-pause-kills-pooling"),
        (connector("MultiConnector", connectors=_INSIDE), "pull-reads-blocks-after-lost-lease"),
        (
            "--kv-transfer-config.kv_connector NixlConnector --kv-transfer-config.kv_role kv_both",
            "pull-reads-blocks-after-lost-lease",
        ),
    ],
)
def test_a_feature_counts_however_it_is_switched_on(engine, flags, bug):
    assert answer(engine, served(engine, "llama"), bug) == "no"
    assert answer(engine, served(engine, f"llama {flags}"), bug) == "tried"


def test_offloading_inside_other_connectors_is_as_offloading_alone(engine):
    alone = served(engine, "llama --kv-offloading-size 1")
    inside = served(engine, f"llama {connector('MultiConnector', connectors=_INSIDE)}")
    assert alone.features in inside.features_by_connector
    assert "kv_offloading_size" in inside.traits
    assert "stands for NixlConnector" in inside.notes[0]


@pytest.mark.parametrize(
    "flags", [f"--scheduler-cls {SECRET}.Scheduler", connector(SECRET, password=SECRET)]
)
def test_what_could_not_be_read_makes_a_no_unknown(engine, flags):
    deployment = served(engine, f"llama {flags}")
    assert answer(engine, deployment, "push-load-is-never-given-up") == "unknown"
    assert SECRET not in repr(deployment)


def test_a_false_that_vllm_drops_is_dropped_with_a_note(engine, tmp_path):
    line = read_words(saved(tmp_path, "model: llama\nenable-prefix-caching: false"))
    deployment = resolve(engine, line)
    assert deployment.features["enable_prefix_caching"] is True
    assert "drops `enable-prefix-caching: false`" in deployment.notes[0]


def test_weights_and_devices_change_no_answer(engine, tmp_path):
    with open(f"{engine_args('llama')['model']}/config.json") as file:
        config = json.load(file)
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    text = "model: model\ndtype: bfloat16\ntensor-parallel: 8\ngpu-memory-util: 0.8\n"
    deployment = resolve(engine, read_words(saved(tmp_path, f"{text}model-impl: vllm")))
    assert (deployment.features, deployment.doubts) == (served(engine, "llama").features, ())


@pytest.mark.parametrize(
    ("environment", "flags"),
    [
        ("", "--kv-offloading-size 9000"),
        ("", connector("OffloadingConnector", cpu_bytes_to_use=2**50)),
        ("", connector("SimpleCPUOffloadConnector", cpu_bytes_to_use=2**50)),
        ("VLLM_USE_SIMPLE_KV_OFFLOAD=1", "--kv-offloading-size 9000"),
    ],
)
def test_no_engine_gets_a_deployments_offloading_memory(engine, monkeypatch, environment, flags):
    started, start = [], engine.start
    monkeypatch.setattr(engine, "start", lambda setup: (started.append(setup), start(setup)))
    deployment = resolve(engine, read_words(f"{environment} vllm serve llama {flags}"))
    is_simple = "simple" in f"{environment}{flags}".lower()
    assert f"{'SimpleCPUOffload' if is_simple else 'Offloading'}Connector" in deployment.traits
    assert started
    for settings in (*(each.settings for each in started), *deployment.features_by_connector):
        assert settings.get("kv_offloading_size", 0) <= 2**-10
        assert "cpu_bytes_to_use" not in str(settings)


def test_cache_events_are_published_nowhere(engine):
    events = {"enable_kv_cache_events": True, "publisher": "zmq", "topic": SECRET}
    deployment = served(engine, f"llama --kv-events-config '{json.dumps(events)}'")
    for settings in (deployment.settings, deployment.features):
        assert settings["kv_events_config"] == {"enable_kv_cache_events": True, "publisher": "null"}


@pytest.mark.parametrize(
    "flags",
    [
        f"--hf-token {SECRET} --revision {SECRET} --served-model-name {SECRET}",
        f"--hf-overrides.key {SECRET} --model-loader-extra-config.key {SECRET}",
        connector("OffloadingConnector", eviction_policy=SECRET, cpu_bytes_to_use=2**20),
        f"--spec-model org/{SECRET} --spec-tokens 1",
    ],
)
def test_no_text_is_passed_on(engine, flags):
    assert SECRET not in repr(served(engine, f"mamba2 {flags}"))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (f"api-kye: {SECRET}", "did you mean --api-key"),
        (f"api-key{SECRET}: true", "not a flag"),
        (f"max-num-seqs: {SECRET}", "--max-num-seqs"),
        (f"scheduling-policy: {SECRET}", "choose from fcfs, priority"),
        (f"max-num: {SECRET}", "fits several"),
        (f"enforce-eager: {SECRET}\nport: [1, {SECRET}]", "belongs to no flag"),
        (f"api-key: '{SECRET}\nport: [", "not valid YAML"),
        (f"model: {SECRET}", "not a folder"),
        (f"spec-method: {SECRET}", "no such method"),
        (f"speculative-config: {{num_speculative_tokens: {SECRET}}}", "must be a number"),
        (f"kv-transfer-config: {{kv_role: {SECRET}}}", "--kv-transfer-config"),
        (f"hf-overrides: {SECRET}", "--hf-overrides"),
        (f"hf-overrides: {{hidden_act: {SECRET.upper()}}}", "did not start"),
        (f"max-model-len: 100000000\nhf-token: {SECRET}", "vLLM refuses --max-model-len"),
    ],
)
def test_a_bad_configuration_is_named_and_no_value_repeated(engine, tmp_path, text, says):
    with pytest.raises((BadInput, EngineError), match=says) as error:
        resolve(engine, read_words(saved(tmp_path, f"model: llama\n{text}")))
    assert SECRET not in str(error.value).lower()


def test_a_line_must_name_its_model(engine):
    with pytest.raises(BadInput, match="names no model"):
        served(engine, "--port 8000")
