"""The adapter for vLLM's V1 engine."""
