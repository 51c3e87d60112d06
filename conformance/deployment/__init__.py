"""Read a `vllm serve` configuration, and work out which open bugs it can meet."""
