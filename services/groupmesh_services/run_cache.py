"""What a worker sets up once for each config that it meets, such as a tokenizer or scorers."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache
from pathlib import Path
from typing import Generic, TypeVar

from groupmesh import rpc
from groupmesh.errors import UserError
from groupmesh.v1.runs_pb2 import GetRunRequest
from groupmesh.v1.runs_pb2_grpc import RunServiceStub

T = TypeVar("T")


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--coordinator", help="host:port; without it, no queue is served")
    parser.add_argument("--team", default="local", help="whose runs to work on")
    parser.add_argument("--config", type=Path, help="a JSON config, for requests that name no run")
    parser.add_argument("--gateway", help="host:port")
    parser.add_argument("--lease-seconds", type=float, default=30, help="how long a claim lasts")
    parser.add_argument("--capacity", type=int, default=64, help="groups to work on at once")


class RunCache(Generic[T]):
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
        self._built: dict[str, T] = {}
        self._building = asyncio.Lock()

    async def warm(self) -> None:
        """Sets up the default config now, so that a mistake in it stops the worker at once."""
        if self._default:
            await self.for_config(self._default)

    async def for_config(self, config_json: str) -> T:
        key = self._key(config_json)
        if key not in self._built:
            async with self._building:
                if key not in self._built:
                    self._built[key] = await self._build(config_json)
        return self._built[key]

    async def for_run(self, name: str) -> T:
        if not name and self._default:
            return await self.for_config(self._default)
        if not name or not self._runs:
            raise UserError(f"this worker has no config for the run {name!r}")
        response = await rpc.call(self._runs.GetRun, GetRunRequest(name=name))
        return await self.for_config(response.run.config_json)

    def built(self) -> list[T]:
        return list(self._built.values())
