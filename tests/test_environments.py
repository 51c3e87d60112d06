"""Real uv, installing small wheels that the tests make, with no index."""

import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance.errors import BadInput, EngineError
from conformance.releases import catalog, environments
from tests.harness import NEWEST, command

RELEASE = catalog.release_for("0.35.0")._replace(disk_gb=0.01, gpu_packages_gb=0.005)


def make_wheel(folder, name, version, requires=""):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", "")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture(autouse=True)
def local_wheels(tmp_path, monkeypatch):
    make_wheel(tmp_path, "vllm", "0.35.0", "Requires-Dist: pyairports\nRequires-Dist: tilelang\n")
    make_wheel(tmp_path, "tilelang", "1")
    make_wheel(tmp_path, "setuptools", "1")
    make_wheel(tmp_path, "pyairports", "1")
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{tmp_path}']\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv(environments.CACHE_VARIABLE, str(tmp_path / "my cache"))


def has(environment, module):
    return subprocess.run([environment.python, "-Ic", f"import {module}"]).returncode == 0


def test_two_callers_at_once_install_once_and_say_how_much():
    said = []
    with ThreadPoolExecutor(2) as pool:
        one, two = pool.map(lambda _: environments.ensure(RELEASE, said.append), range(2))
    assert one == two
    assert has(one, "vllm")
    assert not has(one, "pyairports")
    (announcement,) = [line for line in said if line.startswith("Installing vLLM 0.35.0")]
    assert "GB to download" in announcement


def test_a_gpus_packages_are_added_once_there_is_a_driver(monkeypatch):
    said = []
    monkeypatch.setattr(environments, "has_gpu_driver", lambda: False)
    assert not has(environments.ensure(RELEASE, said.append), "tilelang")
    assert any(line.startswith("  Installed 2 packages") for line in said)
    monkeypatch.setattr(environments, "has_gpu_driver", lambda: True)
    environment = environments.ensure(RELEASE, print)
    assert has(environment, "tilelang") and not has(environment, "pyairports")
    environments.ensure(RELEASE, pytest.fail)


def test_an_install_that_was_cut_short_is_made_again():
    environment = environments.ensure(RELEASE, print)
    (environment.folder / "ready").unlink()
    shutil.rmtree(next(environment.folder.glob("lib/*/site-packages/vllm")))
    assert "unfinished" in command("envs").stdout
    assert has(environments.ensure(RELEASE, print), "vllm")


def test_too_little_disk_is_refused_first():
    with pytest.raises(EngineError, match="GB free"):
        environments.ensure(RELEASE._replace(disk_gb=10**9), print)
    assert environments.cached() == []


def test_a_release_that_does_not_exist_gets_the_nearest_that_does():
    with pytest.raises(BadInput, match=r"did you mean '0\.35\.0'"):
        environments.ensure(RELEASE._replace(version="0.35.70"), print)
    assert environments.cached() == []


def test_list_and_prune():
    environments.install(RELEASE, print)
    assert command("envs", "list").stdout.startswith("0.35.0")
    assert command("envs", "prune").returncode == 0
    assert environments.cached() == []
    environments.ensure(RELEASE, print)
    assert "in use" in command("envs", "prune").stdout
    assert environments.cached() != []


@pytest.mark.parametrize(
    ("model", "affected", "must_have", "version"),
    [
        (None, (), False, NEWEST),
        ("jamba", (), True, "0.34.0"),
        ("mamba2", (), True, NEWEST),
        ("jamba", ("==0.5.1", ">=0.6.5,<=0.10.2"), False, "0.10.2"),
        ("jamba", (">=0.35.0",), False, NEWEST),
        ("jamba", (">=0.35.0",), True, "0.34.0"),
    ],
)
def test_the_default_release(model, affected, must_have, version):
    assert catalog.newest_for(model, affected, must_have).version == version
