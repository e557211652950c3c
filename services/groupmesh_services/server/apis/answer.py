"""One request while it is being answered, whoever samples for it and whoever reads it."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Protocol

from grpc import StatusCode

from groupmesh import rpc
from groupmesh.agents import Delta, Reply
from groupmesh.errors import UserError
from groupmesh.server.statuses import Refusal, refusal_for
from groupmesh_services.server.apis import COUNTING, ROUTES
from groupmesh_services.server.apis.exchange import Call, Exchange

OnDelta = Callable[[Delta], bool]
Read = Callable[[], Awaitable[Exchange]]


class Model(Protocol):
    async def reply(self, call: Call, on_delta: OnDelta | None) -> Reply: ...

    async def count_tokens(self, call: Call) -> int: ...


def chat_options(call: Call, on_delta: OnDelta | None) -> dict[str, Any]:
    """Returns the arguments for `Episode.chat`, or for a `Question`."""
    names = "messages", "tools", "tool_choice", "schema", "max_tokens", "stop", "top_logprobs"
    return {name: getattr(call, name) for name in names} | {"on_delta": on_delta}


class Answer:
    """When its last reader leaves, sampling ends. A stream that has begun then counts as far as
    it came, since the caller may act on what it read. Anything else is as if never asked."""

    def __init__(self, path: str, read: Read, model: Model) -> None:
        self._parts: list[str] = []
        self._grown = asyncio.Event()
        self._readers = 0
        self._is_abandoned = False
        self.task = asyncio.create_task(self._make(path, read, model))
        self.task.add_done_callback(lambda _: self._grown.set())

    @property
    def can_repeat(self) -> bool:
        """Tells if a retry can be given this answer."""
        task = self.task
        return not self._is_abandoned and not (
            task.done() and (task.cancelled() or task.exception())
        )

    async def read(self) -> AsyncGenerator[str, None]:
        """Yields the body from its start. A stream yields nothing until it has a token, so that
        an error before then still has its HTTP status."""
        self._readers, sent = self._readers + 1, 0
        try:
            while sent < len(self._parts) or not self.task.done():
                if sent == len(self._parts):
                    self._grown.clear()
                    await self._grown.wait()
                    continue
                text, sent = "".join(self._parts[sent:]), len(self._parts)
                yield text
            self.task.result()
        finally:
            self._readers -= 1
            if not self._readers:
                self.abandon()

    def abandon(self) -> None:
        if not self.task.done():
            self._is_abandoned = True
            if not self._parts:
                self.task.cancel()

    async def _make(self, path: str, read: Read, model: Model) -> None:
        exchange = None
        try:
            exchange = await read()
            if path in COUNTING:
                self._add([json.dumps(exchange.counted(await model.count_tokens(exchange.call)))])
            elif exchange.call.stream:
                await self._stream(exchange, model)
            else:
                call = exchange.call
                replies = await rpc.gather(model.reply(call, None) for _ in range(call.n))
                self._add([json.dumps(exchange.whole(replies))])
        except (Refusal, UserError) as error:
            refusal, names = refusal_for(error), ROUTES[path].names
            if not exchange and refusal.code != StatusCode.OUT_OF_RANGE:
                raise
            name, colon, rest = str(refusal).partition(": ")
            raise Refusal(refusal.code, names.get(name, name) + colon + rest) from None

    async def _stream(self, exchange: Exchange, model: Model) -> None:
        call = exchange.call
        prompt_tokens = await model.count_tokens(call) if exchange.opens_with_usage else 0

        def on_delta(choice: int, delta: Delta) -> bool:
            if not self._parts:
                self._add(exchange.opening(prompt_tokens))
            self._add(exchange.delta(choice, delta))
            return self._is_abandoned

        replies = await rpc.gather(model.reply(call, partial(on_delta, n)) for n in range(call.n))
        for choice, reply in enumerate(replies):
            self._add(exchange.rest(choice, reply))
        self._add(exchange.closing(replies))

    def _add(self, parts: Iterable[str]) -> None:
        self._parts += parts
        self._grown.set()
