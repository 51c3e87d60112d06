"""Run by `rounding`, in a vLLM environment: a trained model's greatest error in each half type."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

name, requests, length = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
torch.set_grad_enabled(False)
prompts = torch.randint(3, 256, (requests, length), generator=torch.Generator().manual_seed(1))
exact = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
texts = exact.generate(
    prompts, attention_mask=torch.ones_like(prompts), min_new_tokens=length, max_new_tokens=length
)


def best(model):
    return model(texts).logits[:, length - 1 : -1].float().log_softmax(-1).max(-1).values


reference, errors = best(exact), {}
for dtype in ("float16", "bfloat16"):
    rounded = best(AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)))
    errors[dtype] = (rounded - reference).abs().max().item()
print(json.dumps(errors))
