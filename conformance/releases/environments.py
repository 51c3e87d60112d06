"""Build, list and remove the cached environments, with uv."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import NamedTuple

import platformdirs
import uv
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from conformance.errors import BadInput, EngineError
from conformance.releases import file_locks, in_use
from conformance.releases.catalog import VERSIONS, Release, no_such_release

CACHE_VARIABLE = "VLLM_CONFORMANCE_CACHE"
# Written last, so that an environment without it is an interrupted install.
_READY = "ready"
# The oldest releases have wheels for this Python alone. V1's take whichever is at hand.
_PYTHON_FOR_V0, _PYTHON_FOR_V1 = "3.11", ">=3.11,<3.14"
# Old releases depend on pyairports, a name that a third party now holds. We never need it.
_NEVER = ("pyairports",)
# Kernels and loaders that `sim` and `cpu` never import. torch needs its own CUDA libraries, and
# some models, such as Kimi Linear, import CUTLASS and the kernels made with it as they are built.
_FOR_A_GPU = (
    *("flashinfer-python", "flashinfer-cubin", "nvidia-cudnn-frontend"),
    *("tilelang", "tokenspeed-mla", "humming-kernels"),
    *("fastsafetensors", "instanttensor", "pynvvideocodec"),
)
_LIGHT = "without-gpu-packages"  # marks an environment that lacks them
_PROGRESS = re.compile(
    r"(Resolved|Prepared|Installed|Bytecode) .*|Downloading .*(\d{3}\.\dMi|Gi)B\)"
)
_GB = 10**9


class Environment(NamedTuple):
    version: str
    folder: Path
    is_ready: bool

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def gigabytes(self) -> float:
        return gigabytes_in(self.folder)


def gigabytes_in(folder: Path) -> float:
    """Disk usage, counting a hard-linked file once."""
    blocks = {}
    for top, _, names in os.walk(folder):
        for name in (".", *names):
            # Another process may be installing or removing.
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(top, name))
                blocks[status.st_dev, status.st_ino] = status.st_blocks
    return sum(blocks.values()) * 512 / _GB


def cache_folder() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("vllm-conformance")


def _environment(version: str) -> Environment:
    folder = cache_folder() / "envs" / version
    found = Environment(version, folder, (folder / _READY).exists())
    # The interpreter is a link, whose target may have been uninstalled since.
    return found._replace(is_ready=found.is_ready and found.python.exists())


def cached() -> list[Environment]:
    names = [path.name for path in (cache_folder() / "envs").glob("[0-9]*/") if path.is_dir()]
    return [_environment(name) for name in sorted(names, key=Version)]


def is_cached(version: str) -> bool:
    return _environment(version).is_ready


def ensure(release: Release, say: Callable[[str], None]) -> Environment:
    """Install it if needed, and keep other processes from removing it until this one exits."""
    in_use.claim(_environment(release.version).folder)
    install(release, say)
    return _environment(release.version)


def install(release: Release, say: Callable[[str], None], downloads: Path | None = None) -> bool:
    """Returns whether this call built it. `downloads` replaces uv's own cache folder."""
    environment = _environment(release.version)
    if environment.is_ready and not _is_too_light(environment):
        return False
    try:
        with _locked(environment, say):
            if _environment(release.version).is_ready:
                if _is_too_light(environment):
                    _add_gpu_packages(release, environment, say)
                return False
            _build(release, environment, say, downloads)
    except OSError as error:
        raise EngineError(f"cannot build {environment.folder}: {error}") from None
    return True


def has_gpu_driver() -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return False


def _goes_light(release: Release) -> bool:
    return bool(release.gpu_packages_gb) and not has_gpu_driver()


def disk_gb_for(release: Release) -> float:
    return release.disk_gb - release.gpu_packages_gb * _goes_light(release)


def _is_too_light(environment: Environment) -> bool:
    return (environment.folder / _LIGHT).exists() and has_gpu_driver()


def _add_gpu_packages(
    release: Release, environment: Environment, say: Callable[[str], None]
) -> None:
    say(f"Adding the packages that a GPU needs to {environment.folder}")
    try:
        _install_vllm(release, environment, _NEVER, say, None)
    except subprocess.CalledProcessError as error:
        raise EngineError(f"uv could not add them:\n{error.stderr}") from None
    (environment.folder / _LIGHT).unlink()


def add_pytest(release: Release, say: Callable[[str], None]) -> None:
    """With what vLLM's own tests import first. No package that is there is moved."""
    environment = _environment(release.version)
    with _locked(environment, say):
        if not environment.python.with_name("pytest").exists():
            say(f"Installing pytest into {environment.folder}")
            packages = "pytest", "pytest-asyncio", "tblib"
            try:
                _uv(
                    "pip",
                    "install",
                    f"--python={environment.python}",
                    *packages,
                    cwd=environment.folder,
                )
            except subprocess.CalledProcessError as error:
                raise EngineError(f"uv could not install pytest:\n{error.stderr}") from None


def remove_if_unused(version: str, say: Callable[[str], None]) -> bool:
    environment = _environment(version)
    with in_use.locked_if_unused(environment.folder) as is_unused:
        if is_unused:
            remove(environment, say)
        return is_unused


def remove(environment: Environment, say: Callable[[str], None]) -> None:
    with _locked(environment, say):
        (environment.folder / _READY).unlink(missing_ok=True)
        shutil.rmtree(environment.folder, ignore_errors=True)


def _locked(environment: Environment, say: Callable[[str], None]) -> AbstractContextManager[object]:
    path = environment.folder.with_name(f".{environment.version}.lock")
    other = f"another process that is installing vLLM {environment.version}"
    return file_locks.acquired(path, other, say)


def _build(
    release: Release, environment: Environment, say: Callable[[str], None], downloads: Path | None
) -> None:
    folder = environment.folder
    shutil.rmtree(folder, ignore_errors=True)
    is_light, disk_gb = _goes_light(release), disk_gb_for(release)
    free = shutil.disk_usage(folder.parent).free / _GB
    if free < disk_gb:
        raise EngineError(
            f"vLLM {release.version} needs about {disk_gb:g} GB in {folder.parent}, which "
            f"has {free:.1f} GB free. Run `vllm-conformance envs prune`, or set {CACHE_VARIABLE}"
        )
    say(
        f"Installing vLLM {release.version}, with torch and its CUDA libraries, into {folder}: "
        f"up to about {release.download_gb:g} GB to download and {disk_gb:g} GB on disk"
    )
    try:
        _uv(
            "venv", "--no-project", "--python", _python_for(release), str(folder), cwd=folder.parent
        )
        if is_light:
            (folder / _LIGHT).touch()
        _install_vllm(release, environment, _NEVER + _FOR_A_GPU * is_light, say, downloads)
    except subprocess.CalledProcessError as error:
        shutil.rmtree(folder, ignore_errors=True)
        reason = " ".join(error.stderr.split())
        if release.version not in VERSIONS and "no version of vllm==" in reason:
            raise BadInput(no_such_release(release.version)) from None
        raise EngineError(f"uv could not install vLLM {release.version}:\n{error.stderr}") from None
    (folder / _READY).touch()


def _install_vllm(
    release: Release,
    environment: Environment,
    without: tuple[str, ...],
    say: Callable[[str], None],
    downloads: Path | None,
) -> None:
    overrides = "".join(f'{name} ; sys_platform == "never"\n' for name in without)
    (environment.folder / "overrides.txt").write_text(overrides)
    until = release.dependencies_until
    _uv(
        *("pip", "install", "--python", str(environment.python), "--compile-bytecode"),
        *("--override", "overrides.txt", "--only-binary", "vllm"),
        *(("--exclude-newer", until) if until else ()),
        *(("--cache-dir", str(downloads), "--link-mode", "hardlink") if downloads else ()),
        *(f"vllm=={release.version}", "setuptools"),
        cwd=environment.folder,
        say=say,
    )


def _python_for(release: Release) -> str:
    if release.has_v0:
        return _PYTHON_FOR_V0
    is_ours_fit = platform.python_version() in SpecifierSet(_PYTHON_FOR_V1)
    return sys.executable if is_ours_fit else _PYTHON_FOR_V1


def _uv(*arguments: str, cwd: Path, say: Callable[[str], None] = lambda _: None) -> None:
    """Says each stage as it ends, and each large download as it begins."""
    command, said = [uv.find_uv_bin(), *arguments], []
    # Run in the cache folder, so that uv reads no settings from the user's project.
    with subprocess.Popen(
        command, cwd=cwd, text=True, stdin=DEVNULL, stdout=DEVNULL, stderr=subprocess.PIPE
    ) as process:
        try:
            for line in process.stderr or ():
                said.append(line)
                if _PROGRESS.fullmatch(line.strip()):
                    say(f"  {line.strip()}")
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, stderr="".join(said))
