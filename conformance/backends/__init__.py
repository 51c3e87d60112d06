"""What lets vLLM run with no GPU, and the tiny models that it runs."""
