"""An agent-loop worker."""

import asyncio

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.entry import run_process
from groupmesh.models.chat import ChatFormat, keep_torch_out
from groupmesh.models.files import locate_model
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.work_pb2 import STAGE_SAMPLE
from groupmesh_services.agent_loop.servicer import Rollouts
from groupmesh_services.agent_loop.single_turn import SingleTurn
from groupmesh_services.leases import queue_jobs
from groupmesh_services.run_cache import RunCache, add_worker_arguments
from groupmesh_services.serving import argument_parser, serve


async def main() -> None:
    parser = argument_parser(__doc__)
    add_worker_arguments(parser)
    arguments = parser.parse_args()
    if not arguments.gateway:
        parser.error("--gateway is required")
    keep_torch_out()
    gateway = GenerationServiceStub(rpc.connect(arguments.gateway))

    def build(config_json: str) -> SingleTurn:
        config = Config.model_validate_json(config_json)
        folder = locate_model(config.model, config.model_revision, weights=False)
        chat = ChatFormat(folder, config.chat_template)
        return SingleTurn(chat, config.rollout.prompt_length, gateway)

    agents = RunCache(
        lambda config: asyncio.to_thread(build, config), arguments.config, arguments.coordinator
    )
    await agents.warm()
    rollouts = Rollouts(agents)
    jobs = queue_jobs(arguments, STAGE_SAMPLE, rollouts.fill)
    await serve(arguments.listen, [rollouts], *jobs)


run_process(lambda: asyncio.run(main()))
