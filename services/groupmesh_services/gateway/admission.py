"""Holds requests here while engines are full, so that they go to whichever frees first."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping

import grpc

from groupmesh.server.fair_queue import FairQueue
from groupmesh.server.statuses import Refusal


class Admission:
    def __init__(
        self,
        capacity: Callable[[], float],
        max_requests: int,
        weights: Mapping[str, float],
        quotas: Mapping[str, int],
    ) -> None:
        """`max_requests` bounds those that wait and run together, as does a team's quota."""
        self._capacity, self._max_requests, self._quotas = capacity, max_requests, quotas
        self._queue: FairQueue[tuple[asyncio.Future[None], int]] = FairQueue(weights)
        self.open: Counter[str] = Counter()
        self.running = 0
        self._weights, self._running_of = weights, Counter[str]()

    async def enter(self, team: str, tokens: int) -> None:
        """Waits for a place. If it returns, the caller must call `leave`."""
        if self.open.total() >= self._max_requests:
            raise Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, "the gateway's queue is full")
        if self.open[team] >= self._quotas.get(team, self._max_requests):
            raise Refusal(
                grpc.StatusCode.RESOURCE_EXHAUSTED, "the team has all the requests it may"
            )
        turn = asyncio.get_running_loop().create_future()
        self.open[team] += 1
        self._queue.push(team, (turn, tokens))
        self.admit()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self.open[team] -= 1
            else:
                self.leave(team, tokens)
            raise

    def leave(self, team: str, unused_tokens: int) -> None:
        self.open[team] -= 1
        self.running -= 1
        self._running_of[team] -= 1
        self._queue.charge(team, -unused_tokens)
        self.admit()

    def admit(self) -> None:
        while self._queue and (self.running < self._capacity() or self._is_owed_a_place()):
            team, (turn, tokens) = self._queue.pop()
            if not turn.cancelled():
                self.running += 1
                self._running_of[team] += 1
                self._queue.charge(team, tokens)
                turn.set_result(None)

    def _is_owed_a_place(self) -> bool:
        """The team that has had least need not wait for others' requests to end, up to its share
        of the places. The engine then makes room for it."""
        team, present = self._queue.first(), +self.open
        if len(present) < 2 or not all(self._queue.is_behind(team, other) for other in present):
            return False
        weights = {name: self._weights.get(name, 1.0) for name in {team, *present}}
        share = self._capacity() * weights[team] / sum(weights.values())
        return self._running_of[team] + 1 <= share
