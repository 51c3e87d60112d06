"""The `gpu` backend's own branches, and CUDA's rules. This says nothing of a real device."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor, wait
from math import inf
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from conformance.backends import on_device
from conformance.drive.setup import Setup
from conformance.drive.topology import is_paired, takes_sim
from conformance.errors import SettingsRefused, Unsupported
from conformance.observation.profile import Feature
from conformance.process.supervisor.supervised import SupervisedEngine, Target, device_report
from conformance.releases.environments import CACHE_VARIABLE
from conformance.run.replay import replay, start_for
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.suite.devices import device_turn
from conformance.trace.model import LATENT_PRESETS, Trace
from conformance.trace.ops import Add, Finish, Prefix
from conformance.triage.impact import impact_of_fixture
from tests import paper_cuda
from tests.faults.catalog import patch_for
from tests.harness import NEWEST, Counted, command, known_on, nightly, python_of
from tests.measure.findings import OPEN
from tests.test_suite import suite

PRESET_FOLDER = Path(on_device.__file__).with_name("presets")
V0_PRELUDE = """
import sys
sys.path.insert(0, {root!r})
from conformance.backends import accelerator, cpu_v0, on_device
from conformance.process.engine_side.fork_server import serve
cpu_v0.install()
accelerator.why_none = lambda: None
defaults = on_device.defaults
on_device.defaults = lambda *given: {{**cpu_v0.ENGINE_ARGS, **defaults(*given)}}
serve(*map(int, sys.argv[-3:]))
"""


def _one_for_each(part_of):
    return {part_of(trace): name for name, trace in OPEN.items()}.values()


ON_A_DEVICE = [name for name, trace in OPEN.items() if not takes_sim(trace.model, trace.engine)]
SAMPLE = {
    *_one_for_each(lambda trace: trace.model),
    *_one_for_each(lambda trace: trace.engine.get("kv_transfer_config", {}).get("kv_connector")),
}


@pytest.fixture(scope="module")
def paper_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("paper")


@pytest.fixture(scope="module")
def _loaded(paper_folder):
    with paper_cuda.engine(NEWEST, paper_folder) as engine:
        yield engine


@pytest.fixture
def newest(_loaded):
    _loaded.patch(patch_for(""))
    return _loaded


@pytest.mark.vllm
def test_on_v0_the_model_loads_once_for_many_examples(tmp_path):
    prelude = V0_PRELUDE.format(root=str(Path(__file__).parents[1]))
    python = tmp_path / "python"
    words = shlex.join([str(python_of("0.7.3")), "-c", prelude])
    python.write_text(f'#!/bin/sh\nexec {words} "$@"')
    python.chmod(0o755)
    before = set(psutil.Process().children())

    with SupervisedEngine(Target("gpu", python)) as engine:
        # With no device, V0 cannot capture a graph.
        pinned = {"enforce_eager": True}
        plan = Plan("jamba", inf, 1, front="sync", pinned=pinned, known=known_on("0.7.3"))
        result = Counted(engine, plan, 8).run()
        crashes = sum(f.count for f in result.findings if f.signature.invariant == "no-crash")
        assert result.backend == "gpu"
        # A known bug's crash ends an engine early.
        assert result.reached["engines started"] <= 2 + crashes <= 4
        assert [finding.signature for finding in result.findings if not finding.known_as] == []

        with device_turn(engine, is_large=True):
            engine.start(Setup("jamba", "sync", {}))
            assert engine.profile.blocks == 1024
        assert set(psutil.Process().children()) == before


@pytest.mark.vllm
def test_cuda_refuses_small_attention_blocks(newest):
    with pytest.raises(SettingsRefused, match="block_size not supported"):
        newest.start(Setup("nemotron-h", "sync", {"block_size": 4}))


@pytest.mark.parametrize("name", [n if n in SAMPLE else nightly(n) for n in ON_A_DEVICE])
@pytest.mark.vllm
def test_cuda_accepts_an_open_bugs_fixture(newest, name):
    trace = OPEN[name]
    if trace.model in LATENT_PRESETS:
        pytest.skip("on CUDA's platform, this model imports kernels that are compiled for a GPU")
    if trace.engine.get("enforce_eager") is False:
        pytest.skip("on CUDA's platform, graphs need a device")
    # There is one device, and stages have no part in the rules for sizes.
    engine = {key: value for key, value in trace.engine.items() if key != "pipeline_parallel_size"}
    if is_paired(engine):
        with pytest.raises(Unsupported, match="sim or cpu"):
            start_for(newest, trace)
        del engine["kv_transfer_config"]
    start_for(newest, Trace(trace.ops, engine, trace.model))
    assert newest.profile.altered == ()
    if not trace.expect.lack_on("gpu"):
        assert replay(newest, trace).reproduces


@pytest.mark.parametrize("name", OPEN)
def test_a_fixture_that_needs_a_slow_copy_says_that_it_may_not_show_on_a_gpu(name):
    needs_slow_copy = (impact := impact_of_fixture(name)) and impact.instant_copies is False
    assert not needs_slow_copy or OPEN[name].expect.lack_on("gpu")


@pytest.mark.vllm
def test_a_model_of_ones_own_does_not_fill_the_device(newest):
    trace = Trace((Add("a", 5, 2),), {"load_format": "dummy"}, str(PRESET_FOLDER / "nemotron-h"))
    assert replay(newest, trace).result.findings == []
    assert newest.profile.blocks == 1024
    assert Feature.STEADY_LOGPROBS in newest.profile.features


@pytest.mark.nightly
@pytest.mark.vllm
def test_the_suite_passes_in_few_processes(tmp_path):
    environment = paper_cuda.environment(NEWEST, tmp_path)
    # The fronts are compared off the device. A gated delta net cannot run without a real one.
    chosen = "not fronts and not unchunked-pooling-loses-vectors"
    flags = f"--vllm-release={NEWEST} --vllm-shards=4 -k '{chosen}'"
    done, outcomes = suite(tmp_path, flags, **environment)
    assert done.returncode == 0, done.stdout
    assert "gpu backend" in done.stdout
    assert outcomes["pytest.xfail"] >= sum(not t.expect.lack_on("gpu") for t in OPEN.values())
    assert paper_cuda.processes(tmp_path) <= 15


@pytest.mark.vllm
def test_a_finding_is_shrunk_off_the_device_and_shows_on_it(newest, paper_folder):
    newest.patch(patch_for("abort-not-reported"))
    starts = []

    def stop_once_shrunk(search):
        starts.append((search.activity, len(paper_cuda.starts(paper_folder))))
        search.is_over = any(finding.is_new for finding in search.result.findings)

    plan = Plan("nemotron-h", inf, 1, front="sync", known=known_on(NEWEST), transitions=1000)
    (found,) = (f for f in Search(newest, plan, stop_once_shrunk).run().findings if f.is_new)
    before = next(count for activity, count in starts if activity.startswith("shrinking"))
    assert len(paper_cuda.starts(paper_folder)) - before <= 5
    assert len(found.trace.ops) <= 4
    assert found.signature in [f.signature for f in replay(newest, found.trace).result.findings]


@pytest.mark.parametrize("fault", ["", "hit-reads-wrong-state"])
@pytest.mark.vllm
def test_a_wrong_state_is_caught_in_float16(newest, fault):
    settings = {"block_size": 64, "max_model_len": 192, "enable_prefix_caching": True}
    ops = Add("a", 66, 1), Finish("a"), Add("b", 66, 4, prefix=Prefix("a", 64))
    newest.patch(patch_for(fault))
    result = replay(newest, Trace(ops, settings, "nemotron-h")).result
    assert result.reached["prefix cache hit"] and result.reached["outputs compared"]
    assert [f.signature.invariant for f in result.findings] == ["output-isolation"] * bool(fault)


@pytest.mark.vllm
def test_auto_passes_over_a_device_that_torch_cannot_use(tmp_path):
    """NVML finds a card, as it does under a driver that is too old."""
    (tmp_path / "sitecustomize.py").write_text(
        "import torch\ntorch.cuda.is_available = lambda: True"
    )
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {python_of("0.5.2")} "$@"')
    python.chmod(0o755)
    found = device_report(Target("gpu", python))
    assert (found.number, "cannot use the device" in found.problem) == (0, True)


@pytest.mark.vllm
def test_the_doctor_says_why_a_backend_cannot_run():
    python_of("0.5.2")
    done = command("doctor", "--vllm=0.5.2", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    gpu, cpu, sim = json.loads(done.stdout)["backends"].values()
    assert (done.returncode, gpu["can_run"], cpu["can_run"], sim["can_run"]) == (
        0,
        False,
        True,
        False,
    )
    assert "finds no device" in gpu["reason"]
    assert "needs vLLM's V1 engine" in sim["reason"]


def test_the_doctor_installs_nothing(tmp_path):
    done = command("doctor", f"--vllm={NEWEST}", env={CACHE_VARIABLE: str(tmp_path / "cache")})
    assert f"vLLM {NEWEST} is not installed yet" in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("dtype", "is_compared"), [("float16", False), ("float32", True)])
@pytest.mark.vllm
def test_outputs_are_not_compared_where_rounding_picks_the_experts(
    newest, tmp_path, dtype, is_compared
):
    config = json.loads((PRESET_FOLDER / "llama" / "config.json").read_text())
    config |= {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
    config |= {"num_local_experts": 2, "num_experts_per_tok": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    trace = Trace((Add("a", 5, 2),), {"load_format": "dummy", "dtype": dtype}, str(tmp_path))
    result = replay(newest, trace).result
    assert ("outputs compared" in result.reached) == is_compared
    assert ("experts" in result.skipped.get("output-isolation", "")) != is_compared


@pytest.mark.vllm
def test_a_scripted_load_leaves_numbers_in_a_block_that_another_layer_had(newest):
    settings = {
        "block_size": 64,
        "max_model_len": 192,
        "max_num_seqs": 4,
        "async_scheduling": False,
    }
    settings |= {"enable_prefix_caching": True, "num_gpu_blocks_override": 15}
    settings["kv_transfer_config"] = {"kv_connector": "ScriptedConnector"}
    ops = Add("a", 2, 1), Finish("a"), Add("b", 2, 1, stop_after=1, remote=1)
    ops += (Add("c", 2, 1, prefix=Prefix("b", 2)),)
    assert replay(newest, Trace(ops, settings, "nemotron-h")).result.findings == []


def test_an_engine_with_cuda_graphs_starts_while_no_other_uses_the_device(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", str(tmp_path))
    ours, other = SimpleNamespace(), SimpleNamespace()

    def start(settings):
        with ours.around_start(Setup("llama", "sync", settings)):
            return True

    with ThreadPoolExecutor(1) as pool, device_turn(ours, is_large=False):
        with device_turn(other, is_large=False):
            assert start({"enforce_eager": True})
            with_graphs = pool.submit(start, {"enforce_eager": False})
            assert not wait([with_graphs], timeout=0.3).done
        assert with_graphs.result(timeout=60)
