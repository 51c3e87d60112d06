"""The adapter for vLLM's V0 engine."""
