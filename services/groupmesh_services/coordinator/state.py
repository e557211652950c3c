"""What the coordinator's servicers share."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, get_args

import grpc
from cachetools import LRUCache
from redis.asyncio import Redis
from redis.exceptions import RedisError

from groupmesh.config import Config
from groupmesh.formats.object_store import StoreUnavailable, pull
from groupmesh.process.entry import warn_user
from groupmesh.protocol.narration import word
from groupmesh.runs.directory import RunDirectory
from groupmesh.server.names import check_run
from groupmesh.server.statuses import Context, Refusal, as_status
from groupmesh.server.threads import in_thread
from groupmesh.v1.runs_pb2 import RUN_STATE_PENDING, RUN_STATE_RUNNING, Run, RunState
from groupmesh_services.coordinator.audit import Audit
from groupmesh_services.coordinator.events import Events
from groupmesh_services.coordinator.plan import RunPlan
from groupmesh_services.coordinator.registry import TeamRegistry
from groupmesh_services.coordinator.storage import Storage
from groupmesh_services.coordinator.store import Ending, Store
from groupmesh_services.coordinator.waiting import OUT_OF_MEMORY, reason_to_wait

T = TypeVar("T")
log = logging.getLogger(__name__)
_CACHED_PLANS = 256
ACTIVE = (RUN_STATE_PENDING, RUN_STATE_RUNNING)


@lru_cache(maxsize=1)
def _warn_of_memory(minute: int) -> None:
    warn_user(OUT_OF_MEMORY)


@lru_cache(maxsize=256)
def config_of(config_json: str) -> Config:
    return Config.model_validate_json(config_json)


@asynccontextmanager
async def handling(context: Context) -> AsyncIterator[None]:
    async with as_status(context):
        try:
            yield
        except RedisError as error:
            if is_full := "maxmemory" in str(error):
                _warn_of_memory(int(time.monotonic() // 60))
            reason = OUT_OF_MEMORY if is_full else f"Redis: {error}"
            raise Refusal(grpc.StatusCode.UNAVAILABLE, reason) from error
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
        self.store, self.audit = Store(redis), Audit(storage)
        self._changing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.events = Events(redis)
        self._plans: LRUCache[tuple[str, bytes | None], RunPlan] = LRUCache(_CACHED_PLANS)

    async def run(self, name: str) -> Run:
        if (run := await self.store.get(check_run(name))) is None:
            raise Refusal(grpc.StatusCode.NOT_FOUND, f"there is no run {name}")
        return run

    async def described(self, name: str) -> Run:
        """Returns a run, with what it waits for."""
        if (run := await self.run(name)).state in ACTIVE:
            still = await self.store.standstill(name)
            if still.milliseconds > 1000 and await self.store.is_full():
                run.waiting = OUT_OF_MEMORY
            else:
                run.waiting = reason_to_wait(
                    run, still, config_of(run.config_json).trainer.min_nodes
                )
        return run

    async def is_active(self, name: str) -> bool:
        return bool((run := await self.store.get(name)) and run.state in ACTIVE)

    def changing(self, run: str) -> asyncio.Lock:
        """Is held while one of a team's runs is installed or deleted."""
        return self._changing[run.partition("/runs/")[0]]

    async def delete(self, name: str) -> None:
        """Redis forgets the run last, so that a deletion which is cut short can be repeated."""
        await in_thread(self.storage.remove, name)
        await self.store.delete(name)

    async def plan(self, name: str) -> RunPlan:
        key = (name, await self.store.launch(check_run(name)))
        if key not in self._plans:
            self._plans[key] = await self._load_plan((await self.run(name)).directory)
        return self._plans[key]

    async def create(self, name: str, request_id: str, directory: str, ended: bool = False) -> None:
        plan = await self._load_plan(directory)
        if ended:
            note = {"request_id": request_id, "ending": {"state": "succeeded"}}
            await in_thread(self.storage.write_note, name, note)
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
            await in_thread(self.storage.note_end, name, **ending)
        return True

    async def change_teams(self, change: Callable[..., T], *arguments: Any) -> T:
        """Calls a method of the registry. Replicas that share no disk take turns through Redis."""
        async with self.store.lock("teams") if self.registry.is_remote else nullcontext():
            return await in_thread(change, *arguments)

    async def keep_restored(self, may_fail_over: bool = False) -> None:
        """Makes Redis agree with the runs' directories whenever it is found empty, or a replica
        has taken over, which may lack the last writes."""
        while True:
            with suppress(RedisError, StoreUnavailable):
                server = await self.store.server_id() if may_fail_over else "any"
                known = await self.store.restored_on()
                if known is None or (may_fail_over and known != server):
                    for name in await in_thread(self.storage.runs):
                        await self._restore(name, is_behind=known is not None)
                    await self.store.mark_restored(server)
            await asyncio.sleep(1)

    async def _restore(self, name: str, is_behind: bool) -> None:
        try:
            note = await in_thread(self.storage.note, name)
            if is_behind:  # It may have lost which trainer is the current one.
                await self.store.fence(check_run(name))
            if is_behind or await self.store.get(check_run(name)) is None:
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
            return await in_thread(load, self.storage.readable(RunDirectory(Path(directory))))
        except OSError as error:
            raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from error
