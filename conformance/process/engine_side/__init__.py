"""What runs under vLLM's interpreter, with the standard library and this package alone."""
