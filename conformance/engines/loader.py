"""The one place that imports vLLM's adapters and backends, late, and in the right order."""

import os
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from conformance.backends import accelerator, models
from conformance.engines import EngineError
from conformance.engines.adapter import Adapter
from conformance.observation import Build, Setup


def count_devices() -> int:
    """This may import vLLM, after which the process is of no use to the `cpu` backend."""
    return 0 if accelerator.why_none() else accelerator.count()


class Loader:
    def __init__(self, backend: str) -> None:
        spec = find_spec("vllm")
        if spec is None or spec.origin is None:
            raise EngineError("vLLM is not installed")
        generation = "v0" if (Path(spec.origin).parent / "core/scheduler.py").exists() else "v1"
        self._generation = generation
        if generation == "v0":
            os.environ["VLLM_USE_V1"] = "0"
        self._backend_args = _install(backend, generation)
        self._adapter = import_module(f"conformance.engines.{generation}.engine")
        self.build: Build = self._adapter.describe(_version(Path(spec.origin).parents[1]), backend)

    def script_args(self, model: str | None) -> dict[str, object]:
        return {**(models.engine_args(model) if model else {}), **self._backend_args}

    def start(self, setup: Setup, probe: str | None) -> Adapter:
        base = {**models.engine_args(setup.model), **self._backend_args}
        if self.build.backend == "gpu":
            base |= models.sizes_on_device(setup.model, self._generation)
        adapter: Adapter = self._adapter.start(setup, base, self.build.backend, probe)
        return adapter


def _version(site: Path) -> str:
    # The distribution comes first: the 0.6.2 wheel's `__version__` names a build of 0.6.1.
    for distribution in distributions(name="vllm", path=[str(site)]):
        return distribution.version
    return str(import_module("vllm").__version__)


def _install(backend: str, generation: str) -> dict[str, object]:
    if backend == "gpu":
        if reason := accelerator.why_none():
            raise EngineError(
                f"the gpu backend needs an accelerator, and {reason}. The cpu backend needs none"
            )
        return {}
    if backend == "sim" and generation == "v0":
        raise EngineError("the sim backend needs vLLM's V1 engine alone; use the cpu backend")
    stand_ins = import_module(
        f"conformance.backends.{'sim' if backend == 'sim' else f'cpu_{generation}'}"
    )
    stand_ins.install()
    return dict(stand_ins.ENGINE_ARGS)
