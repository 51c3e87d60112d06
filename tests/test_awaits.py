"""Tasks that end together are met in the same order in every run."""

import asyncio
from contextlib import closing

from conformance.drive.v1.awaits import LoopWithNoThreads


def test_a_set_of_ended_tasks_has_one_order():
    async def order():
        tasks = [asyncio.ensure_future(asyncio.sleep(0, number)) for number in range(4)]
        kept.extend(tasks)
        done, _ = await asyncio.wait(tasks)
        return tuple(each.result() for each in done)

    kept = []
    with closing(LoopWithNoThreads()) as loop:
        assert len({loop.run_until_complete(order()) for _ in range(20)}) == 1
