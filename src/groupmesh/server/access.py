"""Who is calling, and whether they may. A service that is not listed here is for admins."""

import hmac
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import grpc
from cachetools import LRUCache

from groupmesh import rpc
from groupmesh.server.sizes import bounded
from groupmesh.server.statuses import Context, Refusal
from groupmesh.v1 import teams_pb2 as pb
from groupmesh.v1.teams_pb2_grpc import TeamServiceStub

_MEMBERS, _WORKERS = {pb.ROLE_MEMBER}, {pb.ROLE_WORKER}
_BOTH = _MEMBERS | _WORKERS
_ALLOWED = {
    "RunService": _MEMBERS,
    "RunService/GetRun": _BOTH,
    "TeamService/Identify": _BOTH | {pb.ROLE_MONITOR},
    "TeamService/GetUsage": _MEMBERS,
    "WorkService": _WORKERS,
    "TrainingService": _WORKERS,
    "TrainingService/ListRunEngines": {pb.ROLE_ADMIN},
    "GatewayService/SetAsleep": _WORKERS,
    "RendezvousService": _WORKERS,
    "GenerationService": _BOTH,
    "AdapterService": _BOTH,
    "RolloutService": _BOTH,
    "RewardService": _BOTH,
    "EpisodeService": _WORKERS,
    "EndpointService": _WORKERS,
    "ServerReflection": _BOTH,
}
# The last carries an episode's own key, which its servicer checks.
_OPEN = ("/grpc.health.v1.Health/", "/groupmesh.v1.ChatService/")
_CACHE_SECONDS, _CACHED_TOKENS = 5, 4096


@dataclass(frozen=True)
class Caller:
    role: pb.Role.ValueType
    team: pb.Team = field(default_factory=pb.Team)
    token: pb.Token = field(default_factory=pb.Token)

    @property
    def has_expired(self) -> bool:
        return 0 < self.token.expires <= time.time()

    @property
    def is_admin(self) -> bool:
        return self.role == pb.ROLE_ADMIN

    def check(self, name: str) -> str:
        """Checks access to a team, or to anything under one.

        The answer is the same whether or not it exists.
        """
        if not self.is_admin and "/".join(name.split("/")[:2]) != (self.team.name or None):
            raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "that belongs to another team")
        return name


ADMIN = Caller(pb.ROLE_ADMIN)
Lookup = Callable[[str], Awaitable[Caller | None]]
# Without authentication, which is allowed on loopback, everybody is an admin.
_caller: ContextVar[Caller] = ContextVar("caller", default=ADMIN)


def caller() -> Caller:
    return _caller.get()


def peer_host(context: Context) -> str:
    """Returns the IP address that a call comes from."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0]


def asking(coordinator: str) -> Lookup:
    """While the coordinator is down, a token that it has vouched for stays good."""
    stub = TeamServiceStub(rpc.connect(coordinator, token=""))
    # A TTLCache would forget an entry just when an outage needs it.
    known: LRUCache[str, tuple[float, Caller]] = LRUCache(_CACHED_TOKENS)

    async def look_up(token: str) -> Caller | None:
        until, found = known.get(token, (0.0, None))
        if time.monotonic() < until:
            return found
        try:
            reply = await stub.Identify(pb.IdentifyRequest(), metadata=rpc.bearer(token), timeout=2)
            found = Caller(reply.role, reply.team, reply.token)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                known.pop(token, None)
                return None
            if found is None:
                raise Refusal(grpc.StatusCode.UNAVAILABLE, "tokens cannot be checked now") from None
        known[token] = time.monotonic() + _CACHE_SECONDS, found
        return found

    return look_up


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, own_token: str, look_up: Lookup | None = None, team: str = "") -> None:
        """A caller with our own token is one of us. A team's worker serves that `team` alone."""
        self._own, self._look_up, self._team = own_token.encode(), look_up, team

    async def identify(self, authorization: str) -> Caller:
        """Returns who presents this header, who from then on is this task's `caller`."""
        scheme, _, token = authorization.partition(" ")
        if not self._own or hmac.compare_digest(token.encode(errors="replace"), self._own):
            _caller.set(ADMIN)
            return ADMIN
        is_token = (
            scheme.lower() == "bearer" and token.isascii() and token.isalnum() and len(token) < 200
        )
        if not is_token or not self._look_up or not (found := await self._look_up(token)):
            raise Refusal(grpc.StatusCode.UNAUTHENTICATED, "the token is missing, wrong or revoked")
        if found.has_expired:
            raise Refusal(grpc.StatusCode.UNAUTHENTICATED, "the token has expired")
        if self._team and found.role != pb.ROLE_MONITOR:
            found.check(f"teams/{self._team}")
        _caller.set(found)  # Each call has a task of its own, in which its handler runs too.
        return found

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        handler = await continuation(details)
        if handler is None or details.method.startswith(_OPEN):
            return handler
        try:
            given = next((v for k, v in details.invocation_metadata if k == "authorization"), "")
            found = await self.identify(given)
            method = details.method.rpartition(".")[2]
            roles = _ALLOWED.get(method) or _ALLOWED.get(method.partition("/")[0], set())
            if not found.is_admin and found.role not in roles:
                raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "the token's role may not do that")
        except Refusal as refusal:
            return _refusing(refusal)
        return bounded(handler, method)


def _refusing(refusal: Refusal) -> Any:
    async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await context.abort(refusal.code, str(refusal))

    return grpc.stream_stream_rpc_method_handler(refuse)
