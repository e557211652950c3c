"""The engines that a gateway knows: their connections, their health, and who joins or leaves."""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import grpc

from groupmesh import rpc
from groupmesh.v1.engines_pb2 import GetStatusRequest
from groupmesh.v1.engines_pb2_grpc import EngineServiceStub
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh_services.gateway.breaker import Breaker
from groupmesh_services.gateway.router import EngineState, Router
from groupmesh_services.server.multiplex import Call, ManyStub

log = logging.getLogger(__name__)
# Engines get a little more than they can run, so that none waits for the gateway.
OVERFILL = 1.125
_CHECK_SECONDS, _RECHECK_SECONDS, _DNS_SECONDS = 1.0, 0.1, 5.0


class Member:
    def __init__(self, state: EngineState, token: str | None = None) -> None:
        self.state = state
        self.channel = rpc.connect(state.address, token)
        self.generation = ManyStub(GenerationServiceStub(self.channel))
        self.control = EngineServiceStub(self.channel)
        self.breaker = Breaker()
        self.answers = self.draining = False
        self.streams: set[Call] = set()
        self.watcher: asyncio.Task[None] | None = None

    def evict(self) -> None:
        """Takes an engine out of use. Its requests go on elsewhere."""
        for stream in list(self.streams):
            stream.cancel()


class Pool:
    def __init__(self, router: Router, check_timeout: float = 10) -> None:
        self.router = router
        self.members: dict[str, Member] = {}
        #: How many requests the available engines should have.
        self.capacity = math.inf
        self.on_change: Callable[[], None] = lambda: None
        self.changed = asyncio.Event()
        self._check_timeout = check_timeout

    def context_length(self, model: str) -> float:
        """Returns the longest that an engine for the model has, if all of them have said."""
        statuses = (member.state.status for member in self.members.values())
        lengths = (
            s.context_length or math.inf for s in statuses if not model or s.model in (model, "")
        )
        return max(lengths, default=math.inf)

    def add(self, address: str, token: str | None = None) -> None:
        """Calls to the engine carry the token, or else the gateway's own."""
        if address not in self.members:
            member = self.members[address] = Member(self.router.add(address), token)
            member.watcher = asyncio.create_task(self._watch(member))
        self.members[address].draining = False
        self.refresh(self.members[address])

    def drain(self, member: Member) -> None:
        member.draining = True
        self.refresh(member)

    def remove(self, member: Member) -> None:
        if self.members.pop(member.state.address, None):
            self.drain(member)
            self.router.remove(member.state)
            member.evict()
            if member.watcher:
                member.watcher.cancel()

    async def close(self) -> None:
        watchers = [member.watcher for member in self.members.values() if member.watcher]
        for member in list(self.members.values()):
            self.remove(member)
        await asyncio.gather(*watchers, return_exceptions=True)

    def refresh(self, member: Member, *, force: bool = False) -> None:
        is_open = member.breaker.is_open(time.monotonic())
        available = member.answers and not member.draining and not is_open
        if available != member.state.available or force:
            member.state.available = available
            usable = [m.state.status.capacity for m in self.members.values() if m.state.available]
            # With no engine, requests go through and learn so, which beats hanging.
            self.capacity = OVERFILL * sum(usable) if usable and all(usable) else math.inf
            self.changed.set()
            self.changed = asyncio.Event()
            self.on_change()

    async def follow_dns(self, names: Sequence[str]) -> None:
        """Follows names that are each host:port, such as a headless service.

        An address that leaves it is drained.
        """
        known: dict[str, set[str]] = {name: set() for name in names}
        while True:
            for name, before in known.items():
                try:
                    known[name] = await resolve(name)
                except OSError as error:
                    log.warning("%s does not resolve, so its engines stay: %s", name, error)
                for address in known[name] - before:
                    self.add(address)
                for address in (before - known[name]) & self.members.keys():
                    self.drain(self.members[address])
            await asyncio.sleep(_DNS_SECONDS if self.members else 10 * _RECHECK_SECONDS)

    async def _watch(self, member: Member) -> None:
        try:
            while not member.draining or member.state.in_flight:
                await self._check(member)
                await asyncio.sleep(_CHECK_SECONDS if member.answers else _RECHECK_SECONDS)
            member.watcher = None
            self.remove(member)
        finally:
            with suppress(asyncio.CancelledError):
                await member.channel.close()

    async def _check(self, member: Member) -> None:
        state, answered = member.state, member.answers
        capacity = state.status.capacity
        try:
            reply = await member.control.GetStatus(GetStatusRequest(), timeout=self._check_timeout)
            state.observe(reply.status)
            member.answers = True
        except grpc.aio.AioRpcError as error:
            # An engine that only generates is still an engine.
            member.answers = error.code() == grpc.StatusCode.UNIMPLEMENTED
            if answered and not member.answers:
                log.warning("%s does not answer: %s", state.address, error.details())
        if member.answers and not answered:
            log.info("%s is up", state.address)
            member.breaker = Breaker()
        self.refresh(member, force=state.status.capacity != capacity)
        # With nowhere else to go, its requests may as well wait for it.
        if not member.answers and any(m.state.available for m in self.members.values()):
            member.evict()


async def resolve(name: str) -> set[str]:
    host, _, port = name.rpartition(":")
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return {
        f"[{at[0]}]:{port}" if family == socket.AF_INET6 else f"{at[0]}:{port}"
        for family, *_, at in found
    }
