"""Start, call and watch the processes in which vLLM runs."""
