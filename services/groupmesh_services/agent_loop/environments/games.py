"""One episode's environment, as the agent sees it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from groupmesh.errors import UserError
from groupmesh_services.agent_loop.environments.processes import Host, Instance


class Outcome(NamedTuple):
    observation: str
    reward: float
    done: bool


class Game(Protocol):
    async def reset(self, row: dict[str, Any]) -> str: ...

    async def step(self, action: str) -> Outcome: ...


class Games(Protocol):
    #: What an action must fit, if it is JSON.
    schema: dict[str, Any] | None

    async def start(self) -> None: ...

    def open(self) -> AbstractAsyncContextManager[Game]: ...

    async def close(self) -> None: ...


@dataclass
class ForkedGames:
    host: Host
    timeout: float
    schema: dict[str, Any] | None = None

    async def start(self) -> None:
        await self.host.start()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Game]:
        async with self.host.instance() as instance:
            try:
                yield _ForkedGame(instance)
            finally:
                if not instance.is_busy:
                    with suppress(UserError, TimeoutError):  # The game is over, and is in the log.
                        await asyncio.wait_for(instance.call("close"), self.timeout)

    async def close(self) -> None:
        await self.host.close()


@dataclass
class _ForkedGame:
    instance: Instance

    async def reset(self, row: dict[str, Any]) -> str:
        return str(await self.instance.call("reset", row=row))

    async def step(self, action: str) -> Outcome:
        return Outcome(*await self.instance.call("step", action=action))
