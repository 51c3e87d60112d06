"""Which settings we can observe an engine under. The others are refused by name."""

from conformance.drive.setup import Build, Setup
from conformance.drive.topology import (
    devices_for,
    has_worker_processes,
    is_paired,
    is_spread,
    ranks_in,
)
from conformance.errors import Unsupported
from conformance.trace.model import Settings

_OTHER_PROCESS = "the probes reach only the cores and workers that one front end starts here"
_OTHER_HOLDER = "a connector holds blocks where the probes cannot count them"
CONNECTOR_SETTINGS = frozenset({"kv_offloading_size", "kv_transfer_config"})
_OPTIONS = "kv_connector_extra_config"
NEED_OWN_WORKER = frozenset({"worker_extension_cls"})
_OTHER_WORKER = "it puts another worker in place of the one that the probes watch"

# For each setting, the values that leave the engine observable, and why others do not.
_UNOBSERVABLE: dict[str, tuple[tuple[object, ...], str]] = {
    "data_parallel_backend": (("mp",), _OTHER_PROCESS),
    **dict.fromkeys(
        ("data_parallel_rank", "data_parallel_start_rank", "data_parallel_size_local"),
        ((), _OTHER_PROCESS),
    ),
    **dict.fromkeys(
        ("data_parallel_external_lb", "data_parallel_hybrid_lb", "enable_elastic_ep"),
        ((False,), "the ranks must all be behind one front end, from start to end"),
    ),
    "data_parallel_address": (("127.0.0.1",), "our engines listen on loopback alone"),
    "decode_context_parallel_size": ((1,), _OTHER_PROCESS),
    "prefill_context_parallel_size": ((1,), _OTHER_PROCESS),
    "distributed_executor_backend": (("uni", "mp"), _OTHER_PROCESS),
    "worker_use_ray": ((False,), _OTHER_PROCESS),
    "engine_use_ray": ((False,), _OTHER_PROCESS),
    "ec_transfer_config": ((), _OTHER_HOLDER),
    "kv_offloading_backend": (("native",), _OTHER_HOLDER),
    "speculative_model": ((), _OTHER_WORKER),
    "mamba_cache_mode": (("none", "align"), "a Mamba state in every block is not modelled"),
}


def refuse_unobservable(settings: Settings) -> None:
    for name, value in settings.items():
        if name in _UNOBSERVABLE and value not in _UNOBSERVABLE[name][0]:
            raise Unsupported(
                f"cannot observe an engine with {name} = {value!r}: {_UNOBSERVABLE[name][1]}"
            )
    transfer = settings.get("kv_transfer_config", {})
    if not isinstance(transfer, dict) or not isinstance(transfer.get(_OPTIONS, {}), dict):
        raise Unsupported("kv_transfer_config must be a table, as vLLM's KVTransferConfig has it")


def refuse_unfit(setup: Setup, build: Build) -> None:
    refuse_unobservable(setup.settings)
    if setup.front not in build.fronts:
        raise Unsupported(f"this release has no {setup.front} front")
    if setup.settings.keys() & CONNECTOR_SETTINGS and not build.tunable >= CONNECTOR_SETTINGS:
        raise Unsupported("cannot observe a connector in this release")
    is_plain = not is_spread(setup, build) and setup.settings.get("runner") != "pooling"
    if is_paired(setup.settings) and build.backend == "gpu":
        raise Unsupported("NIXL's two engines run over a stand-in, on the sim or cpu backend")
    if is_paired(setup.settings) and not is_plain:
        raise Unsupported("NIXL's two engines take the sync front, one worker each, and no pooling")
    if ranks_in(setup.settings) > 1:
        _refuse_unfit_ranks(setup, build)
    if not has_worker_processes(setup.settings):
        return
    if not build.has_core_process:
        raise Unsupported("cannot observe V0's workers in other processes")
    if names := setup.settings.keys() & NEED_OWN_WORKER:
        raise Unsupported(f"cannot observe workers in other processes with {min(names)} set")
    if (wanted := devices_for(setup.settings)) > build.most_workers:
        raise Unsupported(
            f"these settings need {wanted} workers, and the {build.backend} backend has room for "
            f"{build.most_workers} here"
        )


def _refuse_unfit_ranks(setup: Setup, build: Build) -> None:
    if build.most_ranks == 1:
        raise Unsupported("data parallelism takes the sim or cpu backend, and vLLM 0.33.0 or later")
    if ranks_in(setup.settings) > build.most_ranks:
        raise Unsupported(f"there is room for {build.most_ranks} data-parallel ranks")
    if setup.front != "async" or has_worker_processes(setup.settings):
        raise Unsupported("data-parallel ranks take the async front, and one worker each")
