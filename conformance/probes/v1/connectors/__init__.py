"""Probes for connectors. Any is observed through the base class, and offloading more closely.

Each file has a `SchedulerSide` and a `WorkerSide` as described here.
"""

from typing import Any, Protocol

from conformance.observation.profile import ANY_CONNECTOR, OFFLOADING, SCRIPTED, SCRIPTED_CONNECTOR
from conformance.observation.snapshot import Pool, Units
from conformance.probes.v1.connectors import any_connector, offloading


class SchedulerSide(Protocol):
    """Made from the scheduler, a function that takes events, and a `Pace`."""

    @property
    def is_transferring(self) -> bool: ...

    def pools(self) -> tuple[Pool, ...]: ...

    def borrowed(self) -> Units:
        """The cache blocks to which the connector holds references of its own."""


class WorkerSide(Protocol):
    """Made from the model runner, whether that computes, and a function that takes events."""

    def reset(self) -> None:
        """End every transfer, and drop what the next scheduler would be told of them."""


def kind_of(config: Any) -> str:
    """The model in `conformance.check.transfers` for an engine with this `VllmConfig`."""
    if not (transfer := config.kv_transfer_config):
        return ""
    if transfer.kv_connector == SCRIPTED_CONNECTOR:
        return SCRIPTED
    is_to_host = transfer.get_from_extra_config("spec_name", None) in (None, "CPUOffloadingSpec")
    is_near = config.parallel_config.distributed_executor_backend == "uni"
    is_offloading = transfer.kv_connector == "OffloadingConnector"
    return OFFLOADING if is_offloading and is_to_host and is_near else ANY_CONNECTOR


def probes_for(config: Any) -> Any:
    return offloading if kind_of(config) == OFFLOADING else any_connector
