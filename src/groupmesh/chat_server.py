"""A client of any OpenAI-compatible chat server. It deals in text, so nothing can train on it."""

import asyncio
import os
from dataclasses import dataclass
from typing import Any

import aiohttp

from groupmesh.errors import GroupmeshError, describe
from groupmesh.messages import Messages

_ATTEMPTS = 6
_PASSING = (408, 409, 429, 500, 502, 503, 504)


class ChatServerError(GroupmeshError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Completion:
    text: str
    cut_off: bool
    prompt_tokens: int
    sampled_tokens: int


class ChatServer:
    def __init__(self, url: str, model: str, api_key: str | None, first_wait: float = 0.25) -> None:
        """`$NAME` in the key is read from the environment."""
        self._url, self._model = f"{url.rstrip('/')}/chat/completions", model
        self._first_wait = first_wait
        self._takes_schemas = True
        key = os.path.expandvars(api_key or "")
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(total=600),
        )

    async def close(self) -> None:
        await self._http.close()

    async def complete(
        self, messages: Messages, schema: dict[str, Any] | None = None, **sampling: Any
    ) -> Completion:
        plain = [{"role": m["role"], "content": m["content"]} for m in messages]
        body = {"model": self._model, "messages": plain, **sampling}
        if not schema or not self._takes_schemas:
            return await self._post(body)
        wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        try:
            return await self._post(body | {"response_format": wanted})
        except ChatServerError as error:
            if error.status not in (400, 422):
                raise
        completion = await self._post(body)
        self._takes_schemas = False  # Only now is it known that the schema was the trouble.
        return completion

    async def _post(self, body: dict[str, Any]) -> Completion:
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt and self._first_wait * 2 ** (attempt - 1))
            try:
                async with self._http.post(self._url, json=body) as response:
                    if response.ok:
                        return _completion(await response.json(content_type=None))
                    status, problem = (
                        response.status,
                        f"{response.status} {await response.text():.500}",
                    )
            except (aiohttp.ClientError, TimeoutError) as error:
                status, problem = 503, describe(error)
            except (ValueError, LookupError, TypeError, AttributeError):
                status, problem = 0, "its reply is not a chat completion"
            if status not in _PASSING:
                break
        raise ChatServerError(f"the chat server at {self._url}: {problem}", status)


def _completion(reply: Any) -> Completion:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    return Completion(
        (choice["message"].get("content") or "").encode(errors="replace").decode(),
        choice.get("finish_reason") == "length",
        usage.get("prompt_tokens") or 0,
        usage.get("completion_tokens") or 0,
    )
