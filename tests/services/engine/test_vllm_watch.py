import asyncio
import itertools

import pytest

from groupmesh_services.engine.vllm_watch import until_frozen


async def test_only_a_server_that_stands_still_is_frozen():
    counter = itertools.count()

    def watch(count, busy=True, stopped=False, seconds=0):
        async def metrics():
            await asyncio.sleep(seconds)
            return f'vllm:generation_tokens_total{{engine="0"}} {count()}'

        return asyncio.create_task(until_frozen(metrics, lambda: busy, lambda: stopped, 0.2))

    sound = [watch(counter.__next__), watch(int, busy=False)]
    silent, stopped, stuck = await asyncio.gather(
        watch(int, seconds=99), watch(int, busy=False, stopped=True), watch(int)
    )
    assert "frozen" in silent and "frozen" in stopped and "made no token" in stuck
    for task in sound:
        assert task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
