"""A reward worker."""

import asyncio
import json

from groupmesh.process.entry import run_service
from groupmesh.server.http_routes import application
from groupmesh.server.serving import argument_parser, serve
from groupmesh.v1.work_pb2 import STAGE_SCORE
from groupmesh_services.reward.rubric import Rubric
from groupmesh_services.reward.servicer import Rewards
from groupmesh_services.worker.leases import queue_jobs
from groupmesh_services.worker.run_cache import RunCache, add_worker_arguments, worker_guard


def _without_revision(config_json: str) -> str:
    """Drops `model_revision`, since `train` starts this worker before it looks that up."""
    return json.dumps(json.loads(config_json) | {"model_revision": None})


async def main() -> None:
    parser = argument_parser(__doc__)
    add_worker_arguments(parser, capacity=256)
    arguments = parser.parse_args()
    rubrics = RunCache(
        lambda config: Rubric.start(config, arguments.gateway),
        arguments.config,
        arguments.coordinator,
        key=_without_revision,
    )
    await rubrics.warm()
    rewards = Rewards(rubrics)
    jobs = queue_jobs(arguments, STAGE_SCORE, rewards.fill)
    try:
        guard = worker_guard(arguments)
        await serve(arguments, guard, application(guard), [rewards], rubrics.keep_tidy(), *jobs)
    finally:
        await asyncio.gather(*(rubric.close() for rubric in rubrics.built()))


run_service("reward", main)
