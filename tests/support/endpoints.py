"""A gateway with its HTTP endpoint and an agent loop, in front of a scripted model."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.local.ports import Ports
from groupmesh.server.access import Guard
from groupmesh.server.http_routes import application, serving_http
from groupmesh.server.serving import start_server
from groupmesh.v1.episodes_pb2 import ClaimEpisodeRequest, FinishEpisodeRequest
from groupmesh.v1.episodes_pb2_grpc import EndpointServiceStub, EpisodeServiceStub
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.types_pb2 import PolicyVersion, Prompt, Sampling
from groupmesh_services.agent_loop.external.lobby import Lobby
from groupmesh_services.agent_loop.runner import EpisodeRunner, GroupSpec
from groupmesh_services.gateway.endpoint import Endpoint
from groupmesh_services.gateway.latest_policy import LatestPolicy
from groupmesh_services.gateway.pool import Pool
from groupmesh_services.gateway.router import Router
from groupmesh_services.gateway.servicer import Gateway
from tests.support.builders import settings


@asynccontextmanager
async def gateway_at(address, http, engine):
    pool, guard = Pool(Router()), Guard("secret")
    pool.add(engine)
    gateway, app = Gateway(pool), application(guard)
    endpoint = Endpoint("secret", f"http://{http}/v1", guard, LatestPolicy(gateway, None))
    app.add_routes(endpoint.routes())
    server, _ = await start_server(address, gateway, endpoint)
    try:
        async with serving_http(http, app):
            yield
    finally:
        await server.stop(None)
        await pool.close()


@asynccontextmanager
async def endpoint(folder, model_folder, model, **dotted):
    ports = Ports()
    address, http = ports.reserve(), ports.reserve()
    defaults = {
        "rollout__agent": "external",
        "rollout__prompt_length": 5000,
        "rollout__response_length": 4000,
    }
    config = Config.model_validate(
        settings(model_folder, **defaults | dotted), context={"folder": folder}
    )
    engine, engine_port = await start_server("127.0.0.1:0", model)
    gateways = [gateway_at(address, http, f"127.0.0.1:{engine_port}")]
    await gateways[0].__aenter__()
    channel, episodes = rpc.connect(address), []
    lobby = Lobby(EndpointServiceStub(channel))
    worker, port = await start_server("127.0.0.1:0", lobby)
    lobby.listens_on(port)
    runner = await EpisodeRunner.start(config, GenerationServiceStub(channel), lobby)
    stub = EpisodeServiceStub(rpc.connect(f"127.0.0.1:{port}"))

    def begin():
        sampling = Sampling(temperature=1, top_p=1, max_tokens=config.rollout.response_length)
        prompt = Prompt(messages=[{"role": "user", "content": "hi"}], ground_truth_json='"Z"')
        spec = GroupSpec(prompt, sampling, PolicyVersion(), 1, "", "")
        episodes.append(asyncio.create_task(runner.run(spec, 1)))
        return episodes[-1]

    async def restart_gateway():
        await gateways.pop().__aexit__(None, None, None)
        gateways.append(gateway_at(address, http, f"127.0.0.1:{engine_port}"))
        await gateways[0].__aenter__()

    try:
        yield SimpleNamespace(
            begin=begin,
            claim=lambda: stub.ClaimEpisode(ClaimEpisodeRequest(wait_seconds=30)),
            finish=lambda claim, **fields: stub.FinishEpisode(
                FinishEpisodeRequest(api_key=claim.api_key, **fields)
            ),
            restart_gateway=restart_gateway,
            base_url=f"http://{http}/v1",
            worker=f"127.0.0.1:{port}",
            model=model,
            gateway=GenerationServiceStub(channel),
        )
    finally:
        for episode in episodes:
            episode.cancel()
        await asyncio.gather(*episodes, return_exceptions=True)
        await gateways.pop().__aexit__(None, None, None)
        await asyncio.gather(worker.stop(None), engine.stop(None), channel.close(), runner.close())
        ports.release()
