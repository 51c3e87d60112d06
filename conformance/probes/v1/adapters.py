"""Read a worker's slots for LoRA adapters as a pool."""

from typing import Any

from conformance.observation.snapshot import ADAPTER_SLOTS, Pool, adapter_name


class AdapterProbe:
    def __init__(self, runner: Any, rank: int | None) -> None:
        self._manager, self._rank = runner.lora_manager._adapter_manager, rank

    def reset(self) -> None:
        self._manager.remove_all_adapters()

    def pool(self) -> Pool:
        in_slot, active = self._manager.lora_index_to_id, self._manager._active_adapters
        holders = {
            adapter_name(number): tuple(slot for slot, each in enumerate(in_slot) if each == number)
            for number in active
        }
        return Pool(
            ADAPTER_SLOTS,
            "_active_adapters",
            len(in_slot),
            tuple(slot for slot, each in enumerate(in_slot) if each is None),
            (holders,),
            on_worker=True,
            for_running=False,
            rank=self._rank,
            of_requests=False,
        )
