"""One episode while somebody outside has its key."""

import asyncio
import hashlib
import time
from dataclasses import dataclass, replace
from functools import partial

import grpc

from groupmesh.agents import Episode, OutOfBudget, OverlongPrompt, Reply
from groupmesh.media.intake import Intake
from groupmesh.server.statuses import require
from groupmesh.v1.episodes_pb2 import ChatRequest
from groupmesh_services.server import apis
from groupmesh_services.server.apis.answer import Answer, OnDelta, chat_options
from groupmesh_services.server.apis.exchange import Call, Exchange, Memory, Setting
from groupmesh_services.server.apis.reading import bad, out_of_room, read_body

# How long a stream that has lost its reader may take to reach its next token.
_LAST_TOKEN_SECONDS = 5


class Abandoned(Exception):
    """The episode starts again from nothing."""


class Session:
    def __init__(self, episode: Episode, key: str, intake: Intake | None) -> None:
        self.episode, self.key, self._config = episode, key, episode.config
        self.is_out_of_budget = self.has_reasoned = False
        #: Resolved when the episode is finished, or with a fault of the mesh.
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._setting = Setting(self._config.model, intake, Memory())
        self._answers: dict[bytes, Answer] = {}
        self._running: dict[asyncio.Task[None], Answer] = {}
        self._active = time.monotonic()

    async def wait(self) -> None:
        limit, self._active = self._config.external.idle_seconds, time.monotonic()
        while not self.ended.done():
            idle = 0 if self._running else time.monotonic() - self._active
            if idle >= limit:
                raise Abandoned(f"no request came for {limit:g} s")
            await asyncio.wait([self.ended], timeout=limit - idle)
        self.ended.result()

    async def close(self) -> None:
        if tasks := list(self._running):
            for answer in self._running.values():
                answer.abandon()
            try:
                await asyncio.wait(tasks, timeout=_LAST_TOKEN_SECONDS)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def answer(self, request: ChatRequest) -> Answer:
        """The same request again is a new sample, unless it says that it is a retry."""
        path = request.path or apis.CHAT_COMPLETIONS
        require(path in apis.ROUTES, "path: no such route")
        asked = f"{path} {request.untrained} {request.idempotency_key} ".encode() + request.body
        name = hashlib.sha256(asked).digest()
        earlier = self._answers.get(name)
        if earlier and earlier.can_repeat and (request.is_retry or request.idempotency_key):
            return earlier
        read, model = partial(self._read, path, request.body), _Caller(self, request.untrained)
        answer = self._answers[name] = Answer(path, read, model)
        self._running[answer.task] = answer
        answer.task.add_done_callback(self._settle)
        return answer

    def _settle(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        self._active = time.monotonic()
        error = None if task.cancelled() else task.exception()
        if isinstance(error, grpc.aio.AioRpcError) and not self.ended.done():
            self.ended.set_exception(error)

    async def _read(self, path: str, body: bytes) -> Exchange:
        read = partial(apis.ROUTES[path], read_body(body), self._setting)
        return await asyncio.to_thread(read) if self._setting.intake else read()


@dataclass(frozen=True)
class _Caller:
    """Puts one request's calls to the episode."""

    session: Session
    untrained: bool

    async def reply(self, call: Call, on_delta: OnDelta | None) -> Reply:
        session, config = self.session, self.session.episode.config
        train = not self.untrained and call.model not in config.external.untrained_models
        for key, value in call.sampling.items() if train else ():
            if value != getattr(config.rollout, key, None) and config.external.sampling == "refuse":
                raise bad(
                    key, "the run sets it. Leave it out, or set external.sampling to override"
                )
        options = chat_options(self._with_reasoning_apart(call), on_delta)
        try:
            reply = await session.episode.chat(
                **options, train=train, sampling=None if train else call.sampling
            )
        except (OutOfBudget, OverlongPrompt) as error:
            session.is_out_of_budget |= isinstance(error, OutOfBudget)
            raise out_of_room(str(error)) from None
        session.is_out_of_budget |= train and reply.cut_off  # The Agents SDK raises for that.
        session.has_reasoned |= reply.content != reply.message["content"]
        return reply

    async def count_tokens(self, call: Call) -> int:
        messages = self._with_reasoning_apart(call).messages
        return await self.session.episode.count_tokens(messages, tools=call.tools)

    def _with_reasoning_apart(self, call: Call) -> Call:
        """Marks earlier replies as having their reasoning apart, though a client dropped it."""
        if not self.session.has_reasoned:
            return call
        apart = {"reasoning_content": ""}
        messages = [apart | m if m["role"] == "assistant" else m for m in call.messages]
        return replace(call, messages=messages)
