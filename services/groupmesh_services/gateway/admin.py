"""GatewayService: engines join, drain, leave and sleep."""

import re
from contextlib import AsyncExitStack

import grpc

from groupmesh import rpc
from groupmesh.server.access import caller
from groupmesh.server.statuses import Context, Refusal, as_status, require
from groupmesh.v1 import engines_pb2 as pb
from groupmesh.v1.engines_pb2_grpc import EngineServiceStub, GatewayServiceServicer
from groupmesh_services.gateway.pool import Member, Pool
from groupmesh_services.gateway.run_engines import RunEngines

_ADDRESS = re.compile(r"([A-Za-z0-9.-]{1,253}|\[[0-9a-fA-F:]+\]):[0-9]{1,5}")


class Admin(GatewayServiceServicer):
    def __init__(self, pool: Pool, run_engines: RunEngines | None = None) -> None:
        self._pool, self._run_engines = pool, run_engines

    async def ListEngines(
        self, request: pb.ListEnginesRequest, context: Context
    ) -> pb.ListEnginesResponse:
        return pb.ListEnginesResponse(
            engines=[
                pb.EngineView(
                    address=address,
                    healthy=member.state.available or (member.draining and member.answers),
                    draining=member.draining,
                    in_flight=member.state.in_flight,
                    status=member.state.status,
                )
                for address, member in self._pool.members.items()
            ]
        )

    async def AddEngine(
        self, request: pb.AddEngineRequest, context: Context
    ) -> pb.AddEngineResponse:
        async with as_status(context):
            require(_ADDRESS.fullmatch(request.address), "address must be host:port")
            self._pool.add(request.address)
        return pb.AddEngineResponse()

    async def DrainEngine(
        self, request: pb.DrainEngineRequest, context: Context
    ) -> pb.DrainEngineResponse:
        async with as_status(context):
            self._pool.drain(self._member(request.address))
        return pb.DrainEngineResponse()

    async def RemoveEngine(
        self, request: pb.RemoveEngineRequest, context: Context
    ) -> pb.RemoveEngineResponse:
        async with as_status(context):
            self._pool.remove(self._member(request.address))
        return pb.RemoveEngineResponse()

    async def SetAsleep(
        self, request: pb.SetAsleepRequest, context: Context
    ) -> pb.SetAsleepResponse:
        engines = [member.control for member in self._pool.members.values() if member.answers]
        async with as_status(context), AsyncExitStack() as channels:
            if request.run and self._run_engines:
                engines = []
                for own in await self._run_engines.of(caller().check(request.run)):
                    channel = await channels.enter_async_context(
                        rpc.connect(own.address, own.token)
                    )
                    engines.append(EngineServiceStub(channel))
            elif not caller().is_admin:
                raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "only an admin may, without a run")
            await rpc.gather(
                engine.Sleep(pb.SleepRequest()) if request.asleep else engine.Wake(pb.WakeRequest())
                for engine in engines
            )
        return pb.SetAsleepResponse()

    def _member(self, address: str) -> Member:
        if address not in self._pool.members:
            raise Refusal(grpc.StatusCode.NOT_FOUND, f"there is no engine {address!r:.300}")
        return self._pool.members[address]
