"""A model by its config alone: whole on `sim`, and with one layer of each kind on `cpu`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from conformance.backends.scaling import lacks_weights, scaled
from conformance.run.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Finish, Prefix
from tests.harness import NEWEST, command_json

# About 70 billion parameters, though with narrow heads.
LARGE = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "vocab_size": 262_144,
    "hidden_size": 256,
    "intermediate_size": 1_500_000,
    "num_hidden_layers": 60,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "sliding_window": 16,
    "max_position_embeddings": 4096,
    "torch_dtype": "float32",
}
SIZES = {"block_size": 16, "max_model_len": 128, "max_num_seqs": 2}


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ({"num_hidden_layers": 9}, {"num_hidden_layers": 1}),
        (
            {"num_hidden_layers": 5, "hybrid_override_pattern": "M-M*-", "model_type": "five!"},
            {"num_hidden_layers": 3, "hybrid_override_pattern": "M-*"},
        ),
        (
            {"num_hidden_layers": 3, "layer_types": ["a", "a", "a"], "no_rope_layers": [1, 1, 0]},
            {"num_hidden_layers": 2, "layer_types": ["a", "a"], "no_rope_layers": [1, 0]},
        ),
        (
            {"num_hidden_layers": 32, "attn_layer_period": 8, "num_experts": 16},
            {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
            | {"num_experts": 2},
        ),
        (
            {"num_hidden_layers": 2, "intermediate_size": 1536, "state_size": 16},
            {"num_hidden_layers": 1},
        ),
    ],
)
def test_one_layer_of_each_kind_is_kept(config, changes):
    assert scaled(config) == changes


def test_only_a_folder_with_no_weights_is_scaled(tmp_path):
    assert lacks_weights(str(tmp_path))
    assert not lacks_weights("llama")
    (tmp_path / "model.safetensors").touch()
    assert not lacks_weights(str(tmp_path))


@pytest.mark.parametrize("backend", ["sim", "cpu"])
@pytest.mark.parametrize("change", ["", "window-never-freed"])
def test_a_large_model_runs_by_its_config(engine_for, tmp_path, backend, change):
    (tmp_path / "config.json").write_text(json.dumps(LARGE))
    ops = Add("a", 70, 20), Finish("a"), Add("b", 70, 2, prefix=Prefix("a", 70))
    engine = engine_for(NEWEST, backend, change)
    result = replay(engine, Trace(ops, SIZES, str(tmp_path))).result
    assert bool(result.findings) == bool(change)
    assert change or (result.reached["blocks left behind"] and result.reached["prefix cache hit"])
    assert change or ("outputs compared" in result.reached) == (backend == "cpu")


class _Hub(BaseHTTPRequestHandler):
    """It has one model, of which it has only the config."""

    def do_GET(self):
        path, commit = self.path.partition("?")[0], "0" * 40
        config = json.dumps(LARGE).encode()
        if path.endswith("/config.json"):
            body = config
        elif "/tree/" in path:
            file = {"type": "file", "path": "config.json", "size": len(config), "oid": commit}
            body = json.dumps([file]).encode()
        elif path.startswith("/api/models/"):
            about = {"id": "org/large", "sha": commit, "siblings": [{"rfilename": "config.json"}]}
            body = json.dumps(about).encode()
        else:
            body = b""
        self.send_response(200 if body else 404)
        self.send_header(*(("ETag", commit) if body else ("X-Error-Code", "EntryNotFound")))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.mark.vllm
def test_a_hub_id_with_no_weights_runs_scaled_down(tmp_path):
    (trace := tmp_path / "one.toml").write_text(
        'format = 1\nops = [{ op = "add", id = "a", prompt = 5, max_tokens = 2 }]\n'
        "engine = { max_model_len = 64, max_num_seqs = 2 }"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "127.0.0.1"}
        flags = "--vllm", NEWEST, "--backend", "cpu", "--model", "org/large"
        status, result = command_json("replay", trace, *flags, env=env)
        hub.shutdown()
    assert (status, result["reached"]["outputs compared"]) == (0, 2)
