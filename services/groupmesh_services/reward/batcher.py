"""Gathers single requests into micro-batches, by size or after a short wait."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.types_pb2 import Reward


@dataclass
class Pending:
    request: ScoreRequest
    result: asyncio.Future[Reward]
    arrived: float = field(default_factory=time.monotonic)
    # It was in a batch that was lost, and the culprit is not known.
    suspect: bool = False

    def answer(self, reward: Reward) -> None:
        if not self.result.done():
            self.result.set_result(reward)


class Batcher:
    def __init__(self, size: int, wait_seconds: float, consumers: int = 1) -> None:
        self._size, self._wait_seconds, self._consumers = size, wait_seconds, consumers
        self._queue: deque[Pending] = deque()
        self._grown = asyncio.Event()

    def submit(self, request: ScoreRequest) -> asyncio.Future[Reward]:
        pending = Pending(request, asyncio.get_running_loop().create_future())
        self._queue.append(pending)
        if len(self._queue) in (1, self._size):
            self._grown.set()
        return pending.result

    def put_back(self, batch: Sequence[Pending]) -> None:
        self._queue.extendleft(reversed(batch))
        self._grown.set()

    async def take(self, spread: bool = False) -> list[Pending]:
        """With `spread`, a short queue is shared out, for scorers that gain nothing by batching."""
        while True:
            while self._queue and self._queue[0].result.done():  # Its caller has gone.
                self._queue.popleft()
            left = None
            if self._queue:
                left = self._queue[0].arrived + self._wait_seconds - time.monotonic()
                if left <= 0 or len(self._queue) >= self._size:
                    break
            self._grown.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._grown.wait()
        share = -(-len(self._queue) // self._consumers) if spread else len(self._queue)
        batch = [self._queue.popleft()]
        while len(batch) < min(share, self._size) and not (
            batch[0].suspect or self._queue[0].suspect
        ):
            batch.append(self._queue.popleft())
        return batch
