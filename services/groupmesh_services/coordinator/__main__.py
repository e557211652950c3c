"""The coordinator. GROUPMESH_REDIS_URL names its Redis, which keeps the password out of `ps`."""

import os

from redis.asyncio import BlockingConnectionPool, Redis

from groupmesh.entry import run_service
from groupmesh.errors import UserError
from groupmesh_services.coordinator.rendezvous import Rendezvous
from groupmesh_services.coordinator.runs import Runs
from groupmesh_services.coordinator.state import State
from groupmesh_services.coordinator.training import Training
from groupmesh_services.coordinator.work import Work
from groupmesh_services.serving import argument_parser, serve


async def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    if not (url := os.environ.get("GROUPMESH_REDIS_URL")):
        raise UserError("GROUPMESH_REDIS_URL is not set")
    state = State(Redis.from_pool(BlockingConnectionPool.from_url(url, max_connections=64)))
    servicers = [Runs(state), Work(state), Training(state), Rendezvous(state)]
    await serve(arguments.listen, servicers, state.events.listen())


run_service("coordinator", main)
