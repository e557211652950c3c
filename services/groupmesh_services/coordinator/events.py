"""Wakes waiting calls when a script announces a change, on whichever replica it ran."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from grpc import StatusCode
from redis.asyncio import Redis
from redis.exceptions import RedisError

from groupmesh.server.access import caller
from groupmesh.server.statuses import Refusal

T = TypeVar("T")
log = logging.getLogger(__name__)
# A lease expires without an announcement, and one can be missed while reconnecting.
_LOOK_AGAIN_SECONDS = 1.0
MAX_WAIT_SECONDS = 60.0
# Each asks Redis again at every announcement.
_MOST_WAITING = 1024


class Events:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._next: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._waiting: Counter[str] = Counter()

    async def listen(self) -> None:
        # Before Python 3.12, redis-py loses a cancellation that comes just as it ends a write.
        task = asyncio.current_task()
        assert task
        while not task.cancelling():
            try:
                async with self._redis.pubsub(ignore_subscribe_messages=True) as subscription:
                    await subscription.subscribe("groupmesh:events")
                    while not task.cancelling():
                        if message := await subscription.get_message(timeout=MAX_WAIT_SECONDS):
                            self._next.pop(message["data"].decode(), asyncio.Event()).set()
            except RedisError as error:
                log.info("waiting for Redis: %s", error)
                await asyncio.sleep(0.2)

    async def wait_for(self, topic: str, attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
        """Returns the first result that is not empty, or the last one when the time is up."""
        team = caller().team.name
        if team and self._waiting[team] >= _MOST_WAITING:
            raise Refusal(StatusCode.UNAVAILABLE, f"the team has {_MOST_WAITING} calls waiting")
        self._waiting[team] += 1
        try:
            return await self._look(
                topic, attempt, time.monotonic() + min(MAX_WAIT_SECONDS, seconds)
            )
        finally:
            self._waiting[team] -= 1

    async def _look(self, topic: str, attempt: Callable[[], Awaitable[T]], deadline: float) -> T:
        while True:
            changed = self._next[topic]  # Before the attempt, so that nothing falls between.
            result = await attempt()
            left = deadline - time.monotonic()
            if result or left <= 0:
                return result
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, _LOOK_AGAIN_SECONDS)):
                    await changed.wait()
