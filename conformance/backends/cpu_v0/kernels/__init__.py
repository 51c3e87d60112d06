"""vLLM's GPU kernels, in plain torch. Parameters that vLLM passes by name keep its names."""
