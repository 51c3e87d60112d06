"""The process boundary. `supervisor/` is our side, and `engine_side/` is vLLM's."""
