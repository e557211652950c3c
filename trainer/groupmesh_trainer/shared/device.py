"""Gives teams the device's time by their weights, and counts it in their usage."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import grpc
from prometheus_client import Counter

from groupmesh import rpc
from groupmesh.server.fair_queue import FairQueue
from groupmesh.v1.teams_pb2 import ReportUsageRequest
from groupmesh.v1.teams_pb2_grpc import TeamServiceStub

T = TypeVar("T")
_SECONDS = Counter("groupmesh_trainer_seconds", "Of the shared trainer's device", ["team"])
_REPORT_SECONDS = 2


class Device:
    """One thread computes, because each that does gets a pool of its own from torch."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        #: As of each team's latest request.
        self.weights: dict[str, float] = {}
        self._queue: FairQueue[tuple[Callable[[], Any], int, asyncio.Future[Any]]]
        self._queue = FairQueue(self.weights)  # It counts milliseconds.
        self._arrived, self._usage = asyncio.Event(), ReportUsageRequest()

    async def run(self, team: str, work: Callable[[], T], tokens: int = 0) -> T:
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.push(team, (work, tokens, result))
        self._arrived.set()
        return await result

    async def keep_working(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._queue:
                await self._take_turn()

    async def keep_reporting(self, teams: TeamServiceStub) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            if self._usage.usage:
                report, self._usage = self._usage, ReportUsageRequest()
                with suppress(grpc.aio.AioRpcError):
                    await rpc.call(teams.ReportUsage, report)

    async def _take_turn(self) -> None:
        team, (work, tokens, result) = self._queue.pop()
        started = time.monotonic()
        await asyncio.wait([job := asyncio.get_running_loop().run_in_executor(self.thread, work)])
        seconds, usage = time.monotonic() - started, self._usage.usage[team]
        self._queue.charge(team, 1000 * seconds)
        _SECONDS.labels(team.removeprefix("teams/")).inc(seconds)
        usage.trainer_tokens += tokens
        usage.trainer_milliseconds += round(1000 * seconds)
        if result.cancelled():
            return
        if error := job.exception():
            result.set_exception(error)
        else:
            result.set_result(job.result())
        await asyncio.sleep(0)  # Its caller queues the next piece before a team is chosen.
