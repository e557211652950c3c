"""TeamService: what an operator calls."""

import math
from collections.abc import AsyncIterator

from groupmesh.protocol.narration import word
from groupmesh.server.access import caller
from groupmesh.server.names import check_team
from groupmesh.server.statuses import Context, require
from groupmesh.server.threads import in_thread
from groupmesh.v1 import teams_pb2 as pb
from groupmesh.v1.teams_pb2_grpc import TeamServiceServicer
from groupmesh_services.coordinator.state import State, handling
from groupmesh_services.server.outbox import in_batches

_COUNTED = (
    "requests",
    "context_tokens",
    "sampled_tokens",
    "trainer_tokens",
    "trainer_milliseconds",
)


class Teams(TeamServiceServicer):
    def __init__(self, state: State) -> None:
        self._state, self._registry = state, state.registry
        self._audit = state.audit.noting

    async def SetTeam(self, request: pb.SetTeamRequest, context: Context) -> pb.SetTeamResponse:
        async with handling(context), self._audit(context, "SetTeam", request.team.name):
            team = request.team
            check_team(team.name)
            require(
                team.weight == 0 or 1e-3 <= team.weight < math.inf, "weight must be at least 0.001"
            )
            require(
                min(team.max_runs, team.max_requests, team.max_bytes) >= 0, "a quota is negative"
            )
            await self._state.change_teams(self._registry.set_team, team)
            self._state.storage.of(team.name).mkdir(parents=True, exist_ok=True)
            return pb.SetTeamResponse(team=self._registry.team(team.name))

    async def ListTeams(
        self, request: pb.ListTeamsRequest, context: Context
    ) -> pb.ListTeamsResponse:
        return pb.ListTeamsResponse(teams=self._registry.teams(), tokens=self._registry.tokens())

    async def CreateToken(
        self, request: pb.CreateTokenRequest, context: Context
    ) -> pb.CreateTokenResponse:
        async with handling(context), self._audit(context, "CreateToken", request.team) as entry:
            require(0 <= request.ttl_seconds < 2**40, "ttl_seconds is out of range")
            if request.role in (pb.ROLE_MEMBER, pb.ROLE_WORKER):
                self._registry.team(check_team(request.team))
            else:
                require(request.role in (pb.ROLE_ADMIN, pb.ROLE_MONITOR), "role is required")
                require(not request.team, "an admin or a monitor belongs to no team")
            token, secret = await self._state.change_teams(
                self._registry.create_token, request.team, request.role, request.ttl_seconds
            )
            entry["target"] = f"{token.id} ({word(pb.Role, token.role)} {token.team})".replace(
                " )", ")"
            )
            return pb.CreateTokenResponse(token=token, secret=secret)

    async def RevokeToken(
        self, request: pb.RevokeTokenRequest, context: Context
    ) -> pb.RevokeTokenResponse:
        async with handling(context), self._audit(context, "RevokeToken", request.id):
            await self._state.change_teams(self._registry.revoke, request.id)
            return pb.RevokeTokenResponse()

    async def Identify(self, request: pb.IdentifyRequest, context: Context) -> pb.IdentifyResponse:
        who = caller()
        return pb.IdentifyResponse(
            role=who.role,
            team=who.team if who.team.name else None,
            token=who.token if who.token.id else None,
        )

    async def ReadAudit(
        self, request: pb.ReadAuditRequest, context: Context
    ) -> AsyncIterator[pb.ReadAuditResponse]:
        async with handling(context):
            require(0 <= request.since < 2**36, "since is out of range")
            hours = self._state.audit.read(request.since)
            while (entries := await in_thread(next, hours, None)) is not None:
                async for batch in in_batches(entries, len):
                    yield pb.ReadAuditResponse(entries=batch)

    async def GetUsage(self, request: pb.GetUsageRequest, context: Context) -> pb.GetUsageResponse:
        async with handling(context):
            team, store = self._registry.team(check_team(request.team)).name, self._state.store
            usage = pb.Usage(
                **await store.usage(team),
                stored_bytes=await in_thread(self._state.storage.bytes_of, team),
                active_runs=len(await store.active_runs(team)),
            )
            return pb.GetUsageResponse(usage=usage)

    async def ReportUsage(
        self, request: pb.ReportUsageRequest, context: Context
    ) -> pb.ReportUsageResponse:
        async with handling(context):
            for team, usage in request.usage.items():
                counts = {key: getattr(usage, key) for key in _COUNTED if getattr(usage, key)}
                await self._state.store.add_usage(check_team(team), counts)
            return pb.ReportUsageResponse()
