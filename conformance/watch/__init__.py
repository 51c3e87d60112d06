"""Attach the probes and the monitor to a vLLM that somebody else drives."""

# The folder for the reports, and the one in it through which watched processes report.
FOLDER_VARIABLE, SPOOL_VARIABLE = "VLLM_CONFORMANCE_WATCH", "VLLM_CONFORMANCE_WATCH_SPOOL"
CHECKS_VARIABLE, PATCH_VARIABLE = "VLLM_CONFORMANCE_WATCH_CHECKS", "VLLM_CONFORMANCE_PATCH"
CHECKS = SAMPLED, FULL = "sampled", "full"
SCHEDULER, WORKER, FRONT_END = "the scheduler", "a worker", "the front end"
