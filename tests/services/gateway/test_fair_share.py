"""Counted in tokens from a real engine, so the machine's speed does not matter."""

import asyncio
import threading
from collections import Counter
from functools import partial

import pytest

from groupmesh import rpc
from groupmesh.server.access import Caller, Guard
from groupmesh.v1 import teams_pb2
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh_services.engine.builtin.engine import BuiltInEngine
from groupmesh_services.gateway.pool import Pool
from groupmesh_services.gateway.router import Router
from groupmesh_services.gateway.servicer import Gateway
from tests.support.builders import make_config
from tests.support.engines import running


@pytest.mark.parametrize("weight", [1, 3])
async def test_a_team_keeps_its_share_beside_a_flood_of_longer_requests(
    tiny, serve, weight, record_property
):
    async def look_up(token):
        team = teams_pb2.Team(
            name=f"teams/{token}", weight=weight if token == "calm" else 1, max_requests=999
        )
        return Caller(teams_pb2.ROLE_MEMBER, team)

    config, pool, tokens = make_config(tiny(), engine__max_requests=16), Pool(Router()), Counter()
    engine, gateway = BuiltInEngine(tiny(), config), Gateway(pool)
    async with running(engine, config) as servicer:
        pool.add((await serve(servicer))[0])
        await pool.changed.wait()
        address, _ = await serve(gateway, guard=Guard("admin", look_up))

        async def client(stub, team, length):
            request = GenerateRequest(token_ids=[5], sampling={"top_p": 1, "max_tokens": length})
            while tokens.total() < 12_000:
                (response,) = await rpc.collect(stub.Generate, request)
                tokens[team] += len(response.token_ids) * (tokens.total() < 12_000)

        async with rpc.connect(address, "calm") as calm, rpc.connect(address, "flood") as flood:
            clients = [client(GenerationServiceStub(flood), "flood", 20) for _ in range(300)]
            clients += [client(GenerationServiceStub(calm), "calm", 8) for _ in range(40)]
            # Until both teams wait, the first to come would rightly have the engine to itself.
            engine.scheduler.call(partial((all_wait := threading.Event()).wait, 60))
            finished = asyncio.gather(*clients)
            while gateway.admission.open.total() < len(clients):
                await asyncio.sleep(0.01)
            all_wait.set()
            await finished
        await pool.close()
    record_property("figures", str(dict(tokens)))
    assert tokens["calm"] == pytest.approx(weight * tokens["flood"], rel=0.1)
