"""Top-k and top-p, whose Triton kernel cannot be interpreted. vLLM has a torch version too."""

from vllm.v1.sample.ops import topk_topp_sampler

from conformance.backends.patching import replace


def install() -> None:
    replace(topk_topp_sampler, HAS_TRITON=False)
