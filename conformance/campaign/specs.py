"""The execnet spec of each shard, which says where it runs, as in pytest-xdist's `--tx`."""

import os
import re
from collections.abc import Iterable

import execnet
import psutil

from conformance.errors import BadInput, shown

_BYTES_FOR_EACH_WORKER = 2 << 30


def local_specs(
    workers: int | None, devices: int, devices_each: int, is_repeatable: bool = False
) -> list[str]:
    """The spec of each shard on this machine. With no devices, they share the cores."""
    if not devices:
        # A seed's result depends on the number of shards, so that must not depend on load.
        memory = psutil.virtual_memory()
        fitting = (memory.total if is_repeatable else memory.available) // _BYTES_FOR_EACH_WORKER
        cores = len(os.sched_getaffinity(0))
        return ["popen"] * (max(1, min(cores, fitting)) if workers is None else workers)
    workers = max(1, devices // devices_each) if workers is None else workers
    if workers * devices_each > devices:
        raise BadInput(
            f"{workers} shards need {workers * devices_each} GPUs, and there are {devices}"
        )
    if workers <= 1:
        return ["popen"] * workers
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(devices)))
    share = devices // workers
    groups = (names[index * share : (index + 1) * share] for index in range(workers))
    return [f"popen//env:CUDA_VISIBLE_DEVICES={','.join(group)}" for group in groups]


def given_specs(given: Iterable[str]) -> list[str]:
    """Validate the `--tx` specs, and expand counts such as `3*popen`."""
    specs = []
    for spelled in given:
        times = re.match(r"([0-9]{1,4})\*", spelled)
        spec = spelled[times.end() if times else 0 :].strip()
        try:
            parts = execnet.XSpec(spec)
        except (AttributeError, IndexError, ValueError) as error:
            raise BadInput(f"{shown(spelled)}: {error}") from None
        if not (parts.popen or parts.ssh or parts.socket or parts.vagrant_ssh):
            raise BadInput(f"{shown(spelled)} has none of popen, ssh=HOST and socket=HOST:PORT")
        specs += [spec] * (int(times[1]) if times else 1)
    return specs
