"""A real shared trainer with a real coordinator, in this process."""

import asyncio
from contextlib import asynccontextmanager

from redis.asyncio import Redis

from groupmesh import rpc
from groupmesh.config.shared_engine import engine_config
from groupmesh.server.access import Guard
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh.v1 import teams_pb2
from groupmesh.v1.adapters_pb2_grpc import AdapterServiceStub
from groupmesh_services.coordinator.runs import Runs
from groupmesh_services.coordinator.state import State
from groupmesh_services.coordinator.teams import Teams
from groupmesh_trainer.shared.base import Base
from groupmesh_trainer.shared.device import Device
from groupmesh_trainer.shared.servicer import Adapters


class Handle:
    """Sends one adapter its requests, and numbers them."""

    def __init__(self, stub, name):
        self.stub, self.name, self.sequence = stub, name, 0

    async def send(self, verb, sequence=None, **fields):
        if sequence is None:
            sequence = self.sequence = self.sequence + 1
        request = getattr(pb, f"{verb}Request")(adapter=self.name, sequence=sequence, **fields)
        return await getattr(self.stub, verb)(request)


class Served:
    async def create(self, name, team="red", **fields):
        handle = Handle(self.stubs[team], f"teams/{team}/adapters/{name}")
        fields.setdefault("lora", {"rank": 4})
        await handle.stub.CreateAdapter(pb.CreateAdapterRequest(name=handle.name, **fields))
        return handle


@asynccontextmanager
async def shared_trainer(model, storage, redis_server, serve):
    served = Served()
    async with Redis.from_url(redis_server.url) as redis:
        storage.mkdir()
        served.state = state = State(redis, storage, [str(model)])
        served.coordinator = (await serve(Runs(state), Teams(state)))[1]
        served.base = Base(engine_config([f"model={model}", "dtype=float32"]), storage, 200)
        served.device = Device()
        served.adapters = Adapters(served.base, served.device, served.coordinator)
        address, _ = await serve(served.adapters, guard=Guard("admin", state.registry.look_up))
        served.address, served.stubs, served.tokens = address, {}, {}
        served.stubs["admin"] = AdapterServiceStub(rpc.connect(address, "admin"))
        for team in ("red", "blue"):
            state.registry.set_team(teams_pb2.Team(name=f"teams/{team}"))
            _, token = state.registry.create_token(f"teams/{team}", teams_pb2.ROLE_MEMBER)
            served.stubs[team], served.tokens[team] = (
                AdapterServiceStub(rpc.connect(address, token)),
                token,
            )
        working = asyncio.create_task(served.device.keep_working())
        try:
            yield served
        finally:
            working.cancel()
