"""An agent-loop worker."""

import asyncio
import json
from pathlib import Path

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.entry import run_service
from groupmesh.models.chat import keep_torch_out
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.work_pb2 import STAGE_SAMPLE
from groupmesh_services.agent_loop.runner import Runner
from groupmesh_services.agent_loop.servicer import Rollouts
from groupmesh_services.leases import queue_jobs
from groupmesh_services.run_cache import RunCache, add_worker_arguments
from groupmesh_services.serving import argument_parser, serve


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
    gateway = GenerationServiceStub(rpc.connect(arguments.gateway, spread=False))
    runners = RunCache(
        lambda config: Runner.start(Config.model_validate_json(config), gateway),
        arguments.config,
        arguments.coordinator,
    )
    try:
        await runners.warm()
        if arguments.report:
            arguments.report.write_text(json.dumps((await runners.for_run("")).added_tokens()))
        rollouts = Rollouts(runners)
        jobs = queue_jobs(arguments, STAGE_SAMPLE, rollouts.fill)
        await serve(arguments.listen, [rollouts], *jobs)
    finally:
        await asyncio.gather(*(runner.close() for runner in runners.built()))


run_service("agent-loop", main)
