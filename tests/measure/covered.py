"""Run in the engine's process, as a patch: record its coverage."""

import sys
from pathlib import Path

COVERED = [
    "*/vllm/v1/core/sched/scheduler.py",
    "*/vllm/v1/core/sched/async_scheduler.py",
    "*/vllm/v1/core/block_pool.py",
    "*/vllm/v1/core/kv_cache_coordinator.py",
    "*/vllm/v1/core/kv_cache_manager.py",
    "*/vllm/v1/core/single_type_kv_cache_manager.py",
]
ALSO_MUTATED = [
    "*/vllm/distributed/kv_transfer/kv_connector/v1/nixl/*scheduler.py",
    "*/vllm/distributed/kv_transfer/kv_connector/v1/offloading/scheduler.py",
    "*/vllm/v1/core/encoder_cache_manager.py",
    "*/vllm/v1/core/sched/request_queue.py",
    "*/vllm/v1/core/sched/utils.py",
    "*/vllm/v1/engine/parallel_sampling.py",
    "*/vllm/v1/request.py",
    "*/vllm/v1/engine/output_processor.py",
    "*/vllm/v1/worker/gpu/model_runner.py",
    "*/vllm/v1/worker/gpu/states.py",
    "*/vllm/v1/worker/gpu/model_states/mamba_hybrid.py",
]


def start_coverage(folder):
    sys.path.append(str(folder / "site"))
    import coverage

    include = COVERED + ALSO_MUTATED
    coverage.Coverage(data_file=None, branch=True, include=include, config_file=False).start()


def stop_coverage(folder):
    import coverage

    recorder = coverage.Coverage.current()
    recorder.stop()
    recorder.json_report(outfile=str(folder / "coverage.json"))


if __name__ == "__patch__":
    action, _, place = globals()["ARGUMENT"].partition(" ")
    globals()[action](Path(place))
