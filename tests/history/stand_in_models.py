"""Write the configs that vLLM's tests name into the current folder. It runs in vLLM's Python.

A folder with a model's name is found before the hub is asked. No weights are needed.
"""

import transformers as hf

tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2")
for name, config in {
    "facebook/opt-125m": hf.OPTConfig(architectures=["OPTForCausalLM"]),
    "Qwen/Qwen3-0.6B": hf.Qwen3Config(architectures=["Qwen3ForCausalLM"]),
    "Qwen/Qwen3.5-0.8B": hf.Qwen3Config(architectures=["Qwen3ForCausalLM"]),
    "meta-llama/Llama-3.2-1B-Instruct": hf.LlamaConfig(architectures=["LlamaForCausalLM"]),
    "meta-llama/Llama-3.2-1B": hf.LlamaConfig(architectures=["LlamaForCausalLM"]),
    "vllm/tiny-random-LlamaForCausalLM": hf.LlamaConfig(architectures=["LlamaForCausalLM"]),
}.items():
    config.save_pretrained(name)
    tokenizer.save_pretrained(name)

images = hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
for name, token in {
    "llava-hf/llava-1.5-7b-hf": "<image>",
    "llava-hf/llava-onevision-qwen2-0.5b-ov-hf": "<image>",
    "hf-internal-testing/tiny-random-Qwen2VLForConditionalGeneration": "<|image_pad|>",
}.items():
    tokenizer.add_tokens([token], special_tokens=True)
    hf.LlavaConfig(
        architectures=["LlavaForConditionalGeneration"],
        image_token_index=len(tokenizer) - 1,
        text_config={"model_type": "llama", "max_position_embeddings": 4096},
    ).save_pretrained(name)
    hf.LlavaProcessor(images, tokenizer, patch_size=14, image_token=token).save_pretrained(name)
