"""A client of any OpenAI-compatible chat server. It deals in text, so nothing can train on it."""

import asyncio
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from groupmesh.errors import GroupmeshError, describe
from groupmesh.protocol.messages import Messages

log = logging.getLogger(__name__)

_ATTEMPTS = 6
_LONGEST_WAIT = 60
_PASSING = (408, 409, 429, *range(500, 600))
# OpenAI's reasoning models refuse these. Each has another name there, or has to be left out.
_INSTEAD = {"max_tokens": "max_completion_tokens", "temperature": None, "top_p": None}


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
        """Opens the HTTP session. `$NAME` in the key is read from the environment."""
        self._url, self._model = f"{url.rstrip('/')}/chat/completions", model
        self._first_wait = first_wait
        self._takes_schemas = True
        self._refused: set[str] = set()
        key = os.path.expandvars(api_key or "")
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(total=600),
            proxy=_proxy_for(url),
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
        names = {key: _INSTEAD[key] if key in self._refused else key for key in body}
        sent = {name: body[key] for key, name in names.items() if name}
        wait = 0.0
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(wait)
            wait, text = self._first_wait * 2**attempt, ""
            try:
                async with self._http.post(self._url, json=sent) as response:
                    if response.ok:
                        return _completion(await response.json(content_type=None))
                    status, text = response.status, await response.text()
                    problem, wait = f"{status} {text:.500}", max(wait, _asked(response.headers))
            except (aiohttp.ClientError, TimeoutError) as error:
                status, problem = 503, describe(error)
            except (ValueError, LookupError, TypeError, AttributeError):
                status, problem = 0, "its reply is not a chat completion"
            if status not in _PASSING:
                break
        if (key := _unsupported(text)) in _INSTEAD and key in sent:
            if not _INSTEAD[key] and key not in self._refused:
                log.warning("%s refuses %s=%s, so it uses its own", self._model, key, sent[key])
            self._refused.add(key)
            return await self._post(body)
        raise ChatServerError(f"the chat server at {self._url}: {problem}", status)


def _proxy_for(url: str) -> str | None:
    """Follows HTTPS_PROXY and NO_PROXY. aiohttp's `trust_env` would also send ~/.netrc's
    passwords, and a server on this machine to the proxy."""
    parts = urlsplit(url)
    is_local = (parts.hostname or "").startswith(("localhost", "127.", "::1"))
    if is_local or proxy_bypass(parts.netloc):
        return None
    proxy = getproxies().get(parts.scheme)
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _asked(headers: Mapping[str, str]) -> float:
    """Returns the seconds that the server asks to wait before another attempt, up to a limit."""
    for name, per_second in (("Retry-After-Ms", 1000), ("Retry-After", 1)):
        with suppress(KeyError, ValueError):
            return min(float(headers[name]) / per_second, _LONGEST_WAIT)
    return 0


def _unsupported(text: str) -> str:
    """Returns the parameter that an error says the model does not take, or "" if it names none."""
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(text)["error"]
        if error["code"] in ("unsupported_parameter", "unsupported_value"):
            return str(error["param"])
    return ""


def _completion(reply: Any) -> Completion:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    return Completion(
        (choice["message"].get("content") or "").encode(errors="replace").decode(),
        choice.get("finish_reason") == "length",
        usage.get("prompt_tokens") or 0,
        usage.get("completion_tokens") or 0,
    )
