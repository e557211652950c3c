"""What the coordinator's three servicers share."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

import grpc
from cachetools import LRUCache
from redis.asyncio import Redis
from redis.exceptions import RedisError

from groupmesh.formats.object_store import StoreUnavailable, pull
from groupmesh.protocol.narration import word
from groupmesh.runs.directory import RunDirectory
from groupmesh.server.names import check_run
from groupmesh.server.statuses import Context, Refusal, as_status
from groupmesh.v1.runs_pb2 import Run, RunState
from groupmesh_services.coordinator.events import Events
from groupmesh_services.coordinator.plan import RunPlan
from groupmesh_services.coordinator.registry import TeamRegistry
from groupmesh_services.coordinator.storage import Storage
from groupmesh_services.coordinator.store import Ending, Store

T = TypeVar("T")
log = logging.getLogger(__name__)
_CACHED_PLANS = 256


@asynccontextmanager
async def handling(context: Context) -> AsyncIterator[None]:
    async with as_status(context):
        try:
            yield
        except RedisError as error:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, f"Redis: {error}") from error
        except StoreUnavailable as error:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, str(error)) from error


class State:
    def __init__(
        self,
        redis: Redis,
        storage: Path | None = None,
        models: Sequence[str] = (),
        teachers: Sequence[str] = (),
    ) -> None:
        self.registry, self.storage = TeamRegistry(storage), Storage(storage, models, teachers)
        self.store = Store(redis)
        self.events = Events(redis)
        self._plans: LRUCache[tuple[str, bytes | None], RunPlan] = LRUCache(_CACHED_PLANS)

    async def run(self, name: str) -> Run:
        if (run := await self.store.get(check_run(name))) is None:
            raise Refusal(grpc.StatusCode.NOT_FOUND, f"there is no run {name}")
        return run

    async def plan(self, name: str) -> RunPlan:
        key = (name, await self.store.launch(check_run(name)))
        if key not in self._plans:
            self._plans[key] = await self._load_plan((await self.run(name)).directory)
        return self._plans[key]

    async def create(self, name: str, request_id: str, directory: str, ended: bool = False) -> None:
        plan = await self._load_plan(directory)
        if ended:
            note = {"request_id": request_id, "ending": {"state": "succeeded"}}
            await asyncio.to_thread(self.storage.write_note, name, note)
        await self.store.create(name, request_id, directory, plan.config, plan.revision, ended)

    async def finish(self, name: str, token: str, state: Ending, **details: Any) -> bool:
        """Does `Store.finish`, and notes the end in the run's directory."""
        await self.run(name)
        if not await self.store.finish(name, token, state, **details):
            return False
        ended = await self.run(name)
        how = word(RunState, ended.state)
        if how in get_args(Ending):
            ending = {"state": how, "error": ended.error, "user_error": ended.user_error}
            await asyncio.to_thread(self.storage.note_end, name, **ending)
        return True

    async def change_teams(self, change: Callable[..., T], *arguments: Any) -> T:
        """Calls a method of the registry. Replicas that share no disk take turns through Redis."""
        async with self.store.lock("teams") if self.registry.is_remote else nullcontext():
            return await asyncio.to_thread(change, *arguments)

    async def keep_restored(self) -> None:
        """Rebuilds Redis from the runs' directories whenever it is found empty."""
        while True:
            with suppress(RedisError, StoreUnavailable):
                if not await self.store.is_restored():
                    for name in await asyncio.to_thread(self.storage.runs):
                        await self._restore(name)
                    await self.store.mark_restored()
            await asyncio.sleep(1)

    async def _restore(self, name: str) -> None:
        try:
            note = await asyncio.to_thread(self.storage.note, name)
            if await self.store.get(check_run(name)) is None:
                await self.create(name, note["request_id"], str(self.storage.of(name)))
                if "ending" in note:
                    await self.store.finish(name, "", **note["ending"])
        except (RedisError, StoreUnavailable):
            raise
        except Exception as error:  # One team's damaged run must not stop the others'.
            log.warning("%s cannot be restored: %s", name, error)

    async def _load_plan(self, directory: str) -> RunPlan:
        def load(run: RunDirectory) -> RunPlan:
            pull(run.description)
            pull(run.train_rows)
            return RunPlan.load(run)

        try:
            return await asyncio.to_thread(
                load, self.storage.readable(RunDirectory(Path(directory)))
            )
        except OSError as error:
            raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from error
