"""Data parallelism: vLLM's own client, balancer, coordinator and cores, in a trace's order."""
