"""An agent-loop worker."""

import asyncio
import json
from pathlib import Path

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.models.chat import keep_torch_out
from groupmesh.process.entry import run_service
from groupmesh.server.http_routes import application
from groupmesh.server.serving import argument_parser, serve
from groupmesh.v1.episodes_pb2_grpc import EndpointServiceStub
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.work_pb2 import STAGE_SAMPLE
from groupmesh_services.agent_loop.external.lobby import Lobby
from groupmesh_services.agent_loop.runner import EpisodeRunner
from groupmesh_services.agent_loop.servicer import Rollouts
from groupmesh_services.worker.leases import queue_jobs
from groupmesh_services.worker.run_cache import RunCache, add_worker_arguments, worker_guard


async def main() -> None:
    parser = argument_parser(__doc__)
    add_worker_arguments(parser)
    parser.add_argument("--report", type=Path, help="where to list the agents of --config")
    parser.add_argument("--no-torch", action="store_true", help="start sooner, if no code needs it")
    arguments = parser.parse_args()
    if not arguments.gateway:
        parser.error("--gateway is required")
    if arguments.no_torch:
        keep_torch_out()
    # One replica for all calls, so that it sees a group's samples together.
    channel = rpc.connect(arguments.gateway, spread=False)
    gateway = GenerationServiceStub(channel)
    lobby = Lobby(EndpointServiceStub(channel))
    runners = RunCache(
        lambda config: EpisodeRunner.start(Config.model_validate_json(config), gateway, lobby),
        arguments.config,
        arguments.coordinator,
    )
    try:
        await runners.warm()
        if arguments.report:
            arguments.report.write_text(json.dumps(runners.built()[0].added_tokens()))
        rollouts = Rollouts(runners)
        jobs = queue_jobs(arguments, STAGE_SAMPLE, rollouts.fill)
        guard = worker_guard(arguments)
        app, servicers = application(guard), [rollouts, lobby]
        await serve(
            arguments, guard, app, servicers, runners.keep_tidy(), *jobs, on_port=lobby.listens_on
        )
    finally:
        await asyncio.gather(*(runner.close() for runner in runners.built()))


run_service("agent-loop", main)
