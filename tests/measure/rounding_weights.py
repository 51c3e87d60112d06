"""Run by `rounding` in the engine: weights that every type holds alike."""

from conformance.backends import weights

draw = weights._draw
weights._draw = lambda *given: draw(*given).bfloat16().float()
