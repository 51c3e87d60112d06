"""Weights for a tiny model whose output shows what its caches held.

vLLM's dummy weights are so small that every prompt gives the same tokens, and a request that
resumed from the wrong state would go unnoticed.
"""

import zlib

import torch


def redraw_weights(model: torch.nn.Module) -> None:
    """Overwrite every parameter in place.

    Values depend on the parameter's name and shape alone, so they are the same in every process
    and on every device, and the global generator is left as it was.
    """
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            generator = torch.Generator(device="cpu").manual_seed(zlib.crc32(name.encode()))
            parameter.data.copy_(_draw(name, parameter.shape, generator))


def _draw(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    def uniform(low: float, high: float) -> torch.Tensor:
        empty = torch.empty(shape, dtype=torch.float32, device="cpu")
        return empty.uniform_(low, high, generator=generator)

    def with_deviation(deviation: float) -> torch.Tensor:
        return uniform(-(3**0.5) * deviation, 3**0.5 * deviation)

    owner, _, leaf = name.rpartition(".")
    layer = owner.rpartition(".")[2]
    if leaf == "A":
        # vLLM stores the decay rate itself, which must be negative for the state to stay bounded.
        # With the time step below, the state remembers tens to hundreds of tokens.
        return uniform(-0.2, -0.02)
    if leaf == "A_log":
        return uniform(-3.2, -2.8)
    if leaf == "dt_bias" or (layer, leaf) == ("dt_proj", "bias"):
        return uniform(-2.0, -1.0)
    if leaf == "D":
        # D bypasses the state; a large one would drown it.
        return uniform(0.1, 0.3)
    if "norm" in layer:
        # With positive scales, a model with tied embeddings would repeat its last token forever.
        return uniform(0.8, 1.2) * uniform(-1.0, 1.0).sign()
    if len(shape) < 2:
        return with_deviation(0.1)
    # Scaling by the fan-in keeps activations near 1, far from the limits of float16.
    return with_deviation(_GAINS.get(layer, 1.0) * shape[-1] ** -0.5)


_GAINS = {
    # Logits that are well apart make near ties rare.
    "lm_head": 2.0,
    # Sharper attention, so that the order and the content of the cached keys matter.
    "qkv_proj": 1.5,
}
