"""Applies an adapter's requests in the order of their numbers, and each of them once."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from groupmesh.server.statuses import Refusal, require

#: It is given a function by which it may let the next request begin before it has ended.
Work = Callable[[Callable[[], None]], Coroutine[Any, Any, Any]]
_KEPT_RESULTS, _MOST_AHEAD, _GAP_SECONDS = 16, 4096, 600


class Sequencer:
    def __init__(self) -> None:
        self.next = 1
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._turns: dict[int, asyncio.Event] = {}

    @property
    def is_busy(self) -> bool:
        return not all(task.done() for task in self._tasks.values())

    def knows(self, number: int) -> bool:
        return number in self._tasks or number < self.next

    def submit(self, number: int, work: Work) -> asyncio.Task[Any]:
        """Returns the request's task, which goes on if its caller leaves."""
        if number not in self._tasks:
            require(
                0 < number < self.next + _MOST_AHEAD, f"sequence must be {self.next} or soon after"
            )
            if number < self.next:
                raise Refusal(
                    grpc.StatusCode.ALREADY_EXISTS, f"request {number} was applied long ago"
                )
            self._turns[number] = turn = asyncio.Event()
            self._tasks[number] = task = asyncio.create_task(self._in_turn(number, turn, work))
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return self._tasks[number]

    async def _in_turn(self, number: int, turn: asyncio.Event, work: Work) -> Any:
        try:
            while (waiting_for := self.next) != number:
                try:
                    await asyncio.wait_for(turn.wait(), _GAP_SECONDS)
                except TimeoutError:
                    if waiting_for == self.next and waiting_for not in self._tasks:
                        del self._tasks[number]
                        reason = f"request {waiting_for} never came, so {number} cannot be applied"
                        raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, reason) from None
        finally:
            del self._turns[number]
        try:
            return await work(lambda: self._pass(number))
        finally:
            self._pass(number)

    def _pass(self, number: int) -> None:
        if self.next == number:
            self.next += 1
            for old in [
                n for n, t in self._tasks.items() if t.done() and n <= number - _KEPT_RESULTS
            ]:
                del self._tasks[old]
            if turn := self._turns.get(self.next):
                turn.set()
