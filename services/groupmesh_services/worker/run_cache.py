"""What a worker sets up once for each config that it meets, such as a tokenizer or scorers."""

import argparse
import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from groupmesh import rpc
from groupmesh.errors import UserError
from groupmesh.rpc.credentials import own_token
from groupmesh.runs.mirror import pull_uploads
from groupmesh.server.access import Guard, asking
from groupmesh.v1.runs_pb2 import GetRunRequest
from groupmesh.v1.runs_pb2_grpc import RunServiceStub

_IDLE_SECONDS = 1800


class SetupError(UserError):
    """A config's code or settings do not load."""


class Closes(Protocol):
    async def close(self) -> None: ...


T = TypeVar("T", bound=Closes)


def add_worker_arguments(parser: argparse.ArgumentParser, capacity: int = 64) -> None:
    parser.add_argument("--coordinator", help="host:port; without it, no queue is served")
    parser.add_argument("--team", default="local", help="whose runs to work on")
    parser.add_argument("--config", type=Path, help="a JSON config, for requests that name no run")
    parser.add_argument("--gateway", help="host:port")
    parser.add_argument("--lease-seconds", type=float, default=30, help="how long a claim lasts")
    parser.add_argument("--capacity", type=int, default=capacity, help="groups to work on at once")


def worker_guard(arguments: argparse.Namespace) -> Guard:
    look_up = asking(arguments.coordinator) if arguments.coordinator else None
    return Guard(own_token(), look_up, arguments.team)


@dataclass
class _Entry(Generic[T]):
    value: T
    users: int = 0
    last_used: float = 0.0


class RunCache(Generic[T]):
    """What has been idle for a while is closed, since a worker outlives many runs."""

    def __init__(
        self,
        build: Callable[[str], Awaitable[T]],
        default: Path | None,
        coordinator: str | None,
        key: Callable[[str], str] = str,
    ) -> None:
        """Configs with the same `key` share what is built."""
        self._build = build
        self._key = lru_cache(maxsize=256)(key)
        self._default = default.read_text(encoding="utf-8") if default else None
        self._runs = RunServiceStub(rpc.connect(coordinator)) if coordinator else None
        self._built: dict[str, _Entry[T]] = {}
        self._building = asyncio.Lock()

    async def warm(self) -> None:
        """Sets up the default config now and for good, so that a mistake in it stops the worker."""
        if self._default:
            (await self._entry(self._default)).users += 1

    @asynccontextmanager
    async def using(self, config_json: str) -> AsyncIterator[T]:
        entry = await self._entry(config_json)
        entry.users += 1
        try:
            yield entry.value
        finally:
            entry.users, entry.last_used = entry.users - 1, time.monotonic()

    async def config_of(self, run: str) -> str:
        if not run and self._default:
            return self._default
        if not run or not self._runs:
            raise UserError(f"this worker has no config for the run {run!r}")
        return str((await rpc.call(self._runs.GetRun, GetRunRequest(name=run))).run.config_json)

    def built(self) -> list[T]:
        return [entry.value for entry in self._built.values()]

    async def close_idle(self, seconds: float = _IDLE_SECONDS) -> None:
        for key, entry in list(self._built.items()):
            if not entry.users and time.monotonic() - entry.last_used >= seconds:
                await self._built.pop(key).value.close()

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_SECONDS / 10)
            await self.close_idle()

    async def _entry(self, config_json: str) -> _Entry[T]:
        key = self._key(config_json)
        if key not in self._built:
            async with self._building:
                if key not in self._built:
                    await asyncio.to_thread(pull_uploads, config_json)
                    try:
                        self._built[key] = _Entry(await self._build(config_json))
                    except UserError as error:
                        raise SetupError(str(error)) from error
        return self._built[key]
