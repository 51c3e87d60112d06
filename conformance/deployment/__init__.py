"""What a `vllm serve` configuration is, and which open bugs it can meet."""
