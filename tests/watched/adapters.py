"""Write two adapters for the preset `llama` into a folder. It runs under vLLM's interpreter."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

for name in ("one", "two"):
    (folder := Path(sys.argv[1], name)).mkdir()
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    weights = {"lora_A": torch.randn(8, 128), "lora_B": torch.randn(64, 8)}
    save_file(
        {f"{layer}.{part}.weight": each for part, each in weights.items()},
        folder / "adapter_model.safetensors",
    )
