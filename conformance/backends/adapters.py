"""LoRA adapters with seeded weights and no files. All but the reading of a file is vLLM's."""

from typing import Any

import torch

_RANK = 4


def serve_seeded_adapters(manager: Any) -> None:
    """`manager` is a model runner's. An adapter's weights follow from the number in its path."""

    def load(request: Any) -> Any:
        adapter = manager._adapter_manager.create_dummy_lora(
            request.lora_int_id, _RANK, manager.embedding_modules
        )
        number = int(request.lora_path.rpartition("-")[2])
        generator = torch.Generator(device="cpu").manual_seed(number)
        for layer in adapter.loras.values():
            for halves in (layer.lora_a, layer.lora_b):
                for weight in halves if isinstance(halves, list) else (halves,):
                    drawn = torch.randn(weight.shape, generator=generator, device="cpu")
                    weight.copy_(drawn * 0.5 * weight.shape[-1] ** -0.5)
        return adapter

    manager._load_adapter = load
