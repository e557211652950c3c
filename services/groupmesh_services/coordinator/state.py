"""What the coordinator's three servicers share."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
from redis.asyncio import Redis
from redis.exceptions import RedisError

from groupmesh.runs.directory import RunDirectory
from groupmesh.v1.runs_pb2 import Run
from groupmesh_services.coordinator.events import Events
from groupmesh_services.coordinator.plan import RunPlan
from groupmesh_services.coordinator.store import Store
from groupmesh_services.serving import Context
from groupmesh_services.statuses import Refusal, as_status, require

_ID = "[a-z0-9][a-z0-9-]{0,62}"
_CACHED_PLANS = 256


def check_team(parent: str) -> str:
    require(re.fullmatch(f"teams/{_ID}", parent), f"{parent!r:.200} is not teams/{{team}}")
    return parent


def check_run(name: str) -> str:
    require(
        re.fullmatch(f"teams/{_ID}/runs/{_ID}", name),
        f"{name!r:.200} is not teams/{{team}}/runs/{{run}} in lower-case letters, digits and -",
    )
    return name


@asynccontextmanager
async def handling(context: Context) -> AsyncIterator[None]:
    async with as_status(context):
        try:
            yield
        except RedisError as error:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, f"Redis: {error}") from error


class State:
    def __init__(self, redis: Redis) -> None:
        self.store = Store(redis)
        self.events = Events(redis)
        self._plans: dict[tuple[str, bytes | None], RunPlan] = {}

    async def run(self, name: str) -> Run:
        if (run := await self.store.get(check_run(name))) is None:
            raise Refusal(grpc.StatusCode.NOT_FOUND, f"there is no run {name}")
        return run

    async def plan(self, name: str) -> RunPlan:
        key = (name, await self.store.creation(check_run(name)))
        if key not in self._plans:
            plan = await load_plan((await self.run(name)).directory)
            if len(self._plans) >= _CACHED_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan
        return self._plans[key]


async def load_plan(directory: str) -> RunPlan:
    try:
        return await asyncio.to_thread(RunPlan.load, RunDirectory(Path(directory)))
    except OSError as error:
        raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from error
