"""The engines that a run with full weights has to itself, on its trainer hosts.

A team controls them, so they get the token that their host chose, and never the gateway's own.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from groupmesh import rpc
from groupmesh.v1.training_pb2 import ListRunEnginesRequest, RunEngine
from groupmesh.v1.training_pb2_grpc import TrainingServiceStub
from groupmesh_services.gateway.admission import Admission
from groupmesh_services.gateway.pool import Pool
from groupmesh_services.gateway.router import Router

_IDLE_SECONDS = 120


@dataclass
class Lane:
    """Some engines, and the requests that wait for them."""

    pool: Pool
    admission: Admission


class RunEngines:
    def __init__(self, coordinator: str, make_lane: Callable[[Pool], Lane]) -> None:
        self._stub, self._make_lane = TrainingServiceStub(rpc.connect(coordinator)), make_lane
        self._lanes: dict[str, Lane] = {}
        self._followers: set[asyncio.Task[None]] = set()

    async def of(self, run: str) -> list[RunEngine]:
        reply = await self._stub.ListRunEngines(ListRunEnginesRequest(run=run), timeout=10)
        return list(reply.engines)

    async def lane(self, run: str) -> Lane:
        if run not in self._lanes:
            engines = await self.of(run)
            if run not in self._lanes:
                self._lanes[run] = lane = self._make_lane(Pool(Router()))
                _update(lane.pool, engines)
                self._followers.add(task := asyncio.create_task(self._follow(run, lane)))
                task.add_done_callback(self._followers.discard)
        return self._lanes[run]

    async def _follow(self, run: str, lane: Lane) -> None:
        busy_at = time.monotonic()
        while time.monotonic() - busy_at < _IDLE_SECONDS:
            await asyncio.sleep(1)
            try:
                _update(lane.pool, await self.of(run))
            except grpc.aio.AioRpcError as error:
                if not rpc.is_outage(error) and error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                    break
            if lane.admission.open.total():
                busy_at = time.monotonic()
        del self._lanes[run]
        await lane.pool.close()


def _update(pool: Pool, engines: list[RunEngine]) -> None:
    for address in pool.members.keys() - {engine.address for engine in engines}:
        pool.remove(pool.members[address])
    for engine in engines:
        pool.add(engine.address, engine.token)
