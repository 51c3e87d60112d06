"""Run in the engine's process, as a patch: time a bare engine, or record its coverage."""

import json
import pickle
import sys
import time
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
    "*/vllm/v1/engine/output_processor.py",
    "*/vllm/v1/worker/gpu/model_runner.py",
    "*/vllm/v1/worker/gpu/states.py",
    "*/vllm/v1/worker/gpu/model_states/mamba_hybrid.py",
]


def host():
    frame = sys._getframe()
    while type(frame.f_locals.get("self")).__name__ != "Host":
        frame = frame.f_back
    return frame.f_locals["self"]


def strip_probes(adapter):
    """A probe is an instance attribute in front of a method."""
    scheduler = adapter._core.scheduler
    cache = scheduler.kv_cache_manager
    for owner in (scheduler, cache, cache.block_pool, *cache.coordinator.single_type_managers):
        for name in [name for name in vars(owner) if callable(getattr(type(owner), name, None))]:
            delattr(owner, name)
    adapter._probe.scheduler.note_endings = adapter._note_outputs = lambda *_: None


def time_stages(folder):
    """CPU seconds for the recorded operations: bare, probed, and with observations serialised."""
    from vllm.exceptions import VLLMValidationError

    held = host()
    adapter = held._engine
    runner = adapter._core.model_executor.driver_worker.worker.model_runner
    examples = pickle.loads((folder / "operations").read_bytes())
    stages = {
        "probed": adapter.apply,
        "serialised": lambda *call: pickle.dumps(held.apply(*call), protocol=5),
        "bare": adapter._call,
    }
    seconds = dict.fromkeys(stages, 0.0)
    for example in examples:
        for stage, apply in stages.items():
            held.reset()
            if stage == "bare":
                strip_probes(adapter)
                watched = vars(runner).pop("execute_model")
            began = time.process_time()
            for call in example:
                try:  # noqa: SIM105 - `suppress` would be timed too
                    apply(*call)
                except VLLMValidationError:
                    pass
            seconds[stage] += time.process_time() - began
        runner.execute_model = watched
        del adapter._note_outputs
    (folder / "seconds").write_text(json.dumps(seconds))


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
