"""A worker's open sessions: who may claim them, chat in them and finish them."""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import grpc
from cachetools import FIFOCache

from groupmesh import rpc
from groupmesh.agents import Episode
from groupmesh.errors import UserError
from groupmesh.media.intake import Intake
from groupmesh.server.statuses import Context, Refusal, as_status, require
from groupmesh.v1 import episodes_pb2 as pb
from groupmesh.v1.episodes_pb2_grpc import (
    ChatServiceServicer,
    EndpointServiceStub,
    EpisodeServiceServicer,
)
from groupmesh_services.agent_loop.external.session import Session

_REMEMBERED_KEYS = 65536


class Lobby(EpisodeServiceServicer, ChatServiceServicer):
    def __init__(self, gateway: EndpointServiceStub) -> None:
        self._gateway, self._port = gateway, 0
        self._registration: pb.RegisterWorkerResponse | None = None
        self._sessions: dict[str, Session] = {}
        self._unclaimed: asyncio.Queue[tuple[Session, asyncio.Event]] = asyncio.Queue()
        self._finished: FIFOCache[str, None] = FIFOCache(_REMEMBERED_KEYS)

    def listens_on(self, port: int) -> None:
        self._port = port

    @property
    def base_url(self) -> str:
        assert self._registration
        return self._registration.base_url

    @asynccontextmanager
    async def open(self, episode: Episode, intake: Intake | None) -> AsyncIterator[Session]:
        """The `intake` stores the images that come in the session's requests."""
        if self._registration is None:
            self._registration = await rpc.call(
                self._gateway.RegisterWorker, pb.RegisterWorkerRequest(port=self._port)
            )
        session = Session(episode, self._registration.key_prefix + secrets.token_hex(16), intake)
        self._sessions[session.key] = session
        try:
            yield session
        finally:
            del self._sessions[session.key]
            await session.close()

    async def offer(self, session: Session) -> None:
        """Returns once it has been claimed."""
        self._unclaimed.put_nowait((session, claimed := asyncio.Event()))
        await claimed.wait()

    async def ClaimEpisode(
        self, request: pb.ClaimEpisodeRequest, context: Context
    ) -> pb.ClaimEpisodeResponse:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(60, request.wait_seconds)):
                while True:
                    session, claimed = await self._unclaimed.get()
                    if session.key in self._sessions and self._registration:
                        claimed.set()
                        return pb.ClaimEpisodeResponse(
                            api_key=session.key,
                            base_url=self.base_url,
                            prompt=session.episode.prompt,
                            worker=self._registration.worker,
                            idle_seconds=session.episode.config.external.idle_seconds,
                        )
        return pb.ClaimEpisodeResponse()

    async def FinishEpisode(
        self, request: pb.FinishEpisodeRequest, context: Context
    ) -> pb.FinishEpisodeResponse:
        async with as_status(context):
            require(math.isfinite(request.reward), "the reward must be finite")
            if request.api_key not in self._finished:
                session = self._live(request.api_key, grpc.StatusCode.NOT_FOUND)
                self._finished[session.key] = None
                session.episode.reward = request.reward if request.HasField("reward") else None
                session.episode.answer = request.answer if request.HasField("answer") else None
                if request.error:
                    session.ended.set_exception(UserError(request.error))
                else:
                    session.ended.set_result(None)
            return pb.FinishEpisodeResponse()

    async def Chat(self, request: pb.ChatRequest, context: Context) -> pb.ChatResponse:
        async with as_status(context):
            session = self._live(request.api_key, grpc.StatusCode.UNAUTHENTICATED)
            parts = [part async for part in session.answer(request).read()] if request.body else []
            model = session.episode.config.model
            return pb.ChatResponse(completion_json="".join(parts), model=model)

    async def StreamChat(self, request: pb.StreamChatRequest, context: Context) -> None:
        async with as_status(context):
            session = self._live(request.request.api_key, grpc.StatusCode.UNAUTHENTICATED)
            async with aclosing(session.answer(request.request).read()) as parts:
                async for events in parts:
                    await context.write(pb.StreamChatResponse(events=events))

    def _live(self, key: str, code: grpc.StatusCode) -> Session:
        if (session := self._sessions.get(key)) is None or session.ended.done():
            raise Refusal(code, "the episode has ended or expired")
        return session
