"""Change a loaded vLLM function in memory, to try a fix or to plant a fault."""
