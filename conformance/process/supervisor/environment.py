"""The environment variables that vLLM runs under."""

from collections.abc import Mapping

# Without these vLLM reports usage, and opens a socket outward to learn its own address.
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
FORCED = PRIVATE | {
    # The sync front has its core in its own process.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONHASHSEED": "0",
}
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def for_vllm(given: Mapping[str, str]) -> dict[str, str]:
    return {**_DEFAULTS, **given, **FORCED}
