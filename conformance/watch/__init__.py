"""Attach the probes and the monitor to a vLLM that somebody else drives."""
