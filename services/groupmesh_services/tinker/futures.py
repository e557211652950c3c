"""Each request's result, until its client has had time to fetch it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import grpc

from groupmesh.server.statuses import Refusal

# A result goes this long after it was first fetched, or else after it was ready.
_FETCHED_SECONDS, _UNFETCHED_SECONDS = 60, 1800
_TEAM_BYTES, _LEAST_BYTES = 2**28, 2**13


@dataclass
class _Entry:
    task: asyncio.Task[Any]
    size: int
    until: float = float("inf")


class Futures:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _Entry] = {}
        self._bytes: Counter[str] = Counter()

    def start(
        self, team: str, name: str, size: int, work: Callable[[], Coroutine[Any, Any, Any]]
    ) -> None:
        """Begins the work, unless it has been begun under this name. It will hold `size` bytes."""
        if (team, name) in self._entries:
            return
        if (size := max(size, _LEAST_BYTES)) + self._bytes[team] > _TEAM_BYTES:
            self._drop(lambda key, entry: key[0] == team and not entry.size)
            raise Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, "the team has too much waiting")
        self._bytes[team] += size
        self._entries[team, name] = entry = _Entry(asyncio.create_task(work()), size)

        def ended(task: asyncio.Task[Any]) -> None:
            entry.until = time.monotonic() + _UNFETCHED_SECONDS
            if not task.cancelled():
                task.exception()  # It is for whoever fetches it.

        entry.task.add_done_callback(ended)

    async def wait(self, team: str, name: str, seconds: float) -> asyncio.Task[Any] | None:
        """Returns the task, which may still be running, or None if there is none by that name."""
        if not (entry := self._entries.get((team, name))):
            return None
        if (await asyncio.wait([entry.task], timeout=seconds))[0]:
            self._bytes[team] -= entry.size
            entry.size, entry.until = 0, min(entry.until, time.monotonic() + _FETCHED_SECONDS)
        return entry.task

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(10)
            self._drop(lambda _, entry: entry.until < time.monotonic())

    def _drop(self, is_over: Callable[[tuple[str, str], _Entry], bool]) -> None:
        for key in [key for key, entry in self._entries.items() if is_over(key, entry)]:
            self._bytes[key[0]] -= self._entries.pop(key).size
