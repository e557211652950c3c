"""An OpenEnv server, which keeps one session for each WebSocket."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp

from groupmesh.config.environment import OpenEnvOptions
from groupmesh.errors import UserError, describe, suggest
from groupmesh_services.agent_loop.environments.games import Outcome

_FULL_SECONDS = 0.2
_BOOKKEEPING = ("metadata", "done", "reward")


class OpenEnvGames:
    def __init__(self, options: OpenEnvOptions, timeout: float) -> None:
        self.options, self._timeout = options, timeout
        self.url = re.sub("^ws", "http", options.url).rstrip("/").removesuffix("/ws")
        self.action_key = options.action_key
        self.schema: dict[str, Any] | None = None

    async def start(self) -> None:
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        try:
            async with asyncio.timeout(self._timeout), self.http.get(f"{self.url}/schema") as reply:
                reply.raise_for_status()
                action = (await reply.json())["action"]
        except (aiohttp.ClientError, TimeoutError, KeyError) as error:
            raise UserError(f"environment.options.url: {describe(error)}") from None
        fields = {k: v for k, v in action.get("properties", {}).items() if k != "metadata"}
        if self.action_key and self.action_key not in fields:
            advice = suggest(self.action_key, fields)
            raise UserError(
                f"environment.options.action_key: the action has no such field. {advice}"
            )
        if [field.get("type") for field in fields.values()] == ["string"]:
            (self.action_key,) = fields
        if not self.action_key:
            self.schema = action | {"properties": fields, "additionalProperties": False}

    @asynccontextmanager
    async def open(self) -> AsyncIterator["_Session"]:
        session = _Session(self)
        try:
            yield session
        finally:
            await session.close()

    async def close(self) -> None:
        await self.http.close()


class _Session:
    def __init__(self, games: OpenEnvGames) -> None:
        self._games = games
        self._socket: aiohttp.ClientWebSocketResponse[Any] | None = None

    async def reset(self, row: dict[str, Any]) -> str:
        given = {"seed": row["seed"]} | self._games.options.reset
        while (answer := await self._send("reset", given)).get("code") == "CAPACITY_REACHED":
            await self.close()
            await asyncio.sleep(_FULL_SECONDS)
        return self._outcome(answer).observation

    async def step(self, action: str) -> Outcome:
        key = self._games.action_key
        try:
            given = {key: action} if key else json.loads(action)
        except ValueError:  # It was cut off.
            return Outcome("Error: the action is not whole JSON", 0.0, False)
        answer = await self._send("step", given)
        if answer.get("code") == "VALIDATION_ERROR":
            return Outcome(f"Error: {json.dumps(answer.get('errors'))}", 0.0, False)
        return self._outcome(answer)

    async def close(self) -> None:
        if socket := self._socket:
            self._socket = None
            await socket.close()

    async def _send(self, kind: str, data: Any) -> dict[str, Any]:
        try:
            self._socket = self._socket or await self._games.http.ws_connect(
                f"{self._games.url}/ws"
            )
            # A server that is full says so and hangs up, perhaps before this is sent.
            with suppress(ConnectionError):
                await self._socket.send_json({"type": kind, "data": data})
            answer: dict[str, Any] = (await self._socket.receive_json())["data"]
        except (aiohttp.ClientError, TypeError) as error:
            raise UserError(f"the environment's server left in {kind}: {describe(error)}") from None
        return answer

    def _outcome(self, answer: dict[str, Any]) -> Outcome:
        if "observation" not in answer:
            raise UserError(f"the environment's server says: {answer.get('message')!s:.500}")
        shown: Any = {k: v for k, v in answer["observation"].items() if k not in _BOOKKEEPING}
        if key := self._games.options.observation_key:
            if key not in shown:
                raise UserError(f"observation_key: there is no {key!r}. {suggest(key, shown)}")
            shown = shown[key]
        elif len(shown) == 1:
            (shown,) = shown.values()
        text = shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
        return Outcome(text, float(answer.get("reward") or 0), bool(answer.get("done")))
