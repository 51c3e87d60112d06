"""The http front: vLLM's own app over the async front, with no socket."""
