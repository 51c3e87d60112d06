"""Read a quantized model's config as if it were not.

Its kernels need a device and half precision. On `sim` no weight is used, and none changes a cache.
"""

from importlib import import_module
from typing import Any

from conformance.backends.patching import replace

_quantized: set[str] = set()


def was_quantized(model: str) -> bool:
    return model in _quantized


def install() -> None:
    module = import_module("vllm.config.model")
    read = module.get_config

    def get_config(model: object, *args: Any, **kwargs: Any) -> Any:
        config = read(model, *args, **kwargs)
        for part in (config, config.get_text_config()):
            for name in ("quantization_config", "compression_config"):
                if vars(part).pop(name, None):
                    _quantized.add(str(model))
        return config

    replace(module, get_config=get_config)
