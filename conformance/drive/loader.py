"""The one place that imports vLLM's adapters and backends, late, and in the right order."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from conformance.backends import accelerator, models, on_device, scaling
from conformance.drive.adapter import Adapter
from conformance.drive.served import Served, ServeLine
from conformance.drive.setup import Build, Devices, Setup
from conformance.drive.surface import Document, Surface
from conformance.errors import EngineError
from conformance.patching import sources
from conformance.patching.edits import Changes, DoesNotApply, Edit
from conformance.probes import names, renames
from conformance.probes.names.survey import Survey, refusal
from conformance.trace.model import PRESETS


def devices() -> Devices:
    """This may import vLLM and use a device, after which the process is of no other use."""
    if problem := accelerator.why_none() or accelerator.why_unusable():
        return Devices(0, problem=problem)
    return Devices(accelerator.count(), accelerator.describe())


class Loader:
    def __init__(self, backend: str) -> None:
        spec = find_spec("vllm")
        if spec is None or spec.origin is None:
            raise EngineError("vLLM is not installed")
        generation = "v1" if _is_v1() else "v0"
        self._generation = generation
        if generation == "v0":
            os.environ["VLLM_USE_V1"] = "0"
        lack = _refusal()
        try:
            self._backend_args = install(backend, generation)
            follow_renames()
            self._adapter = import_module(f"conformance.drive.{generation}.start")
        except (AttributeError, ImportError) as error:
            if lack:
                raise EngineError(f"{lack}\nIt did not load: {error}") from error
            raise
        root = Path(spec.origin).parent
        build = self._adapter.describe(_version(root.parent), backend)
        self.build: Build = build._replace(root=str(root))
        self._note_names()

    @contextmanager
    def patching(self) -> Iterator[None]:
        """What is changed meanwhile is held against the base release, as a tree is."""
        renames.uninstall()
        if _is_v1():
            names.before_a_patch(sources.text_of)
        with sources.noting():
            yield
        if _is_v1():
            names.after_a_patch()
        follow_renames()
        self._note_names()

    def _note_names(self) -> None:
        self.build = self.build._replace(notes=tuple(_survey().notes), refusal=_refusal())

    def prepare_for_many(self) -> None:
        if self._generation == "v1":
            import_module("conformance.backends.cpu_v1.startup").prepare_for_many_engines()
            if "http" in self.build.fronts:
                import_module("conformance.drive.v1.http.app").prepare_for_many()

    def script_args(self, model: str | None) -> dict[str, object]:
        return {**(models.engine_args(model) if model else {}), **self._backend_args}

    def serve_settings(self, line: ServeLine) -> Served:
        reader = import_module("conformance.drive.v1.serve_args")
        served: Served = reader.engine_settings(line)
        return served

    def surface(self) -> Surface | None:
        """V0's is not read."""
        is_v1 = self._generation == "v1"
        return import_module("conformance.drive.v1.surface").surface() if is_v1 else None

    def document(self) -> Document:
        found: Document = import_module("conformance.drive.v1.surface").document()
        return found

    def start(
        self, setup: Setup, probe: str | None, copies_at_once: bool, is_shown: bool
    ) -> Adapter:
        if self._generation == "v1" and self.build.backend != "gpu":
            import_module("conformance.backends.cpu_v1.transfers").copy_at_once(copies_at_once)
        wants_text = setup.front == "http" or "tokenizer" in setup.settings
        with_tokenizer = setup.settings.get("skip_tokenizer_init", not wants_text) is False
        base = {**models.engine_args(setup.model, with_tokenizer), **self._backend_args}
        if self.build.backend == "sim":
            # It computes nothing, so a model's config is enough.
            base["load_format"] = "dummy"
        is_cpu_v1 = (self.build.backend, self._generation) == ("cpu", "v1")
        if is_cpu_v1 and "load_format" not in setup.settings and scaling.lacks_weights(setup.model):
            base |= {"model": scaling.scaled_copy(setup.model), "load_format": "dummy"}
        if self.build.backend == "gpu":
            base |= on_device.defaults(
                setup.model, self._generation, setup.settings, self.build.settings
            )
        adapter: Adapter = self._adapter.start(setup, base, self.build.backend, probe, is_shown)
        return adapter


@cache
def _is_v1() -> bool:
    spec = find_spec("vllm")
    assert spec and spec.origin
    return not (Path(spec.origin).parent / "core/scheduler.py").exists()


def _survey() -> Survey:
    return names.current() if _is_v1() else Survey()


def _refusal() -> str | None:
    lost = [each for each in _survey().lost if not each.use.is_only_watched]
    return refusal(names.subject(), lost) if lost else None


def follow_renames() -> None:
    renames.install(names.given(), _survey())


def _version(site: Path) -> str:
    # The distribution comes first: the 0.6.2 wheel's `__version__` names a build of 0.6.1.
    for distribution in distributions(name="vllm", path=[str(site)]):
        return distribution.version
    return str(import_module("vllm").__version__)


def install(backend: str, generation: str) -> dict[str, object]:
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
    if generation == "v1":
        take_branches(stand_ins.CUDA_BRANCHES)
    return dict(stand_ins.ENGINE_ARGS)


def for_a_server(backend: str, given: dict[str, object]) -> dict[str, object]:
    """The arguments that another program's engine takes on a backend, besides that one's own."""
    model, settings = str(given["model"]), dict[str, object]()
    if model in PRESETS and not Path(model).exists():
        settings = models.engine_args(model, with_tokenizer=True)
        del settings["disable_log_stats"], settings["max_model_len"]
        settings["served_model_name"] = given["served_model_name"] or model
    return settings | {"load_format": "dummy"} if backend == "sim" else settings


def take_branches(conditions: dict[str, str]) -> None:
    for function, condition in conditions.items():
        # Older releases do the same on every device.
        with suppress(DoesNotApply):
            Changes().apply([Edit(function, condition, "True")])
