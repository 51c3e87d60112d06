"""A trace: operations, and the engine to apply them to."""

from dataclasses import dataclass, field
from typing import Any

from conformance.check.violations import Signature
from conformance.trace.ops import Op

FORMAT = 1
ENGINE_FRONTS = ("sync", "async")  # every release has these
FRONTS = (*ENGINE_FRONTS, "http")
BACKENDS = ("gpu", "cpu", "sim")
LATENT_PRESETS = ("deepseek-v3", "deepseek-v3.2", "kimi-linear", "kimi-k3")
WITH_AUDIO = "whisper"
# The presets that each backend cannot run.
LACKING_ON = {"sim": (), "cpu": (WITH_AUDIO,), "gpu": (*LATENT_PRESETS[1:], WITH_AUDIO)}
PRESETS = (
    "jamba",
    "mamba",
    "mamba2",
    "nemotron-h",
    "qwen3-next",
    "qwen3.5",
    "gemma3",
    "llama",
    "gemma4",
    "llama4",
    *LATENT_PRESETS,
    WITH_AUDIO,
)
PRESETS_WITH_IMAGES = ("qwen3.5",)
# vLLM would take DeepSeek's own chat format for it, which the parsers that we draw do not fit.
WITH_OUR_TEMPLATE = {"deepseek-v3.2": {"tokenizer_mode": "hf"}}
PRESETS_WITH_EAGLE = (
    "nemotron-h",
    "gemma3",
    "llama",
    "gemma4",
    "llama4",
    *LATENT_PRESETS,
)  # as wide as our one head
MIXED_TOKENIZER = "mixed"  # as a preset's `tokenizer`
ALL_PRESETS = "all"  # among the models of a search

OFFLOADER, SIMPLE_OFFLOADER = "OffloadingConnector", "SimpleCPUOffloadConnector"
MULTI_CONNECTOR = "MultiConnector"
NIXL_CONNECTORS = NIXL, NIXL_PUSH, _ = "NixlConnector", "NixlPushConnector", "NixlPullConnector"

Settings = dict[str, object]


def connector_in(settings: Settings) -> str | None:
    transfer = settings.get("kv_transfer_config")
    return transfer.get("kv_connector") if isinstance(transfer, dict) else None


def connectors_in(settings: Settings) -> set[str | None]:
    """Those that do the work, where it has several."""
    transfer: Any = settings.get("kv_transfer_config")
    if connector_in(settings) != MULTI_CONNECTOR:
        return {connector_in(settings)}
    inside = transfer.get("kv_connector_extra_config", {}).get("connectors", ())
    return {connector_in({"kv_transfer_config": each}) for each in inside}


def takes_eagle_head(model: str | None, speculation: object) -> bool:
    """Whether these options ask for EAGLE, and leave its model to us."""
    if model not in PRESETS_WITH_EAGLE or not isinstance(speculation, dict):
        return False
    return speculation.get("method") == "eagle" and "model" not in speculation


@dataclass(frozen=True)
class Expect:
    invariant: str | None = None
    kind: str | None = None
    cause: str | None = None
    vllm: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()  # where it is sure to show, if that is not everywhere
    needs: tuple[str, ...] = ()  # what no trace of this bug does without
    takes: tuple[str, ...] = ()  # kinds of cache, and defaults, without which it cannot happen
    same_bug_as: str | None = None  # the fixture that it is another trace of
    other_causes: tuple[str, ...] = ()  # that other traces of this bug have

    def matches(self, signature: Signature) -> bool:
        wanted = (self.invariant, self.kind, self.cause)
        return all(want in (None, have) for want, have in zip(wanted, signature, strict=True))

    def lack_on(self, backend: str | None) -> str | None:
        if backend and self.backends and backend not in self.backends:
            return f"this trace is sure to show only with --backend {' or '.join(self.backends)}"
        return None


@dataclass(frozen=True)
class Trace:
    ops: tuple[Op, ...]
    engine: Settings = field(default_factory=dict)
    model: str | None = None
    front: str = "sync"
    title: str | None = None
    source: str | None = None
    expect: Expect | None = None
