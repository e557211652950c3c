"""The coordinator. GROUPMESH_REDIS_URL names its Redis, which keeps the password out of `ps`."""

import asyncio
import os
from contextlib import suppress

from groupmesh.config.retention import retention_seconds
from groupmesh.errors import UserError
from groupmesh.formats import object_store
from groupmesh.process.entry import run_service
from groupmesh.rpc.credentials import own_token
from groupmesh.server.access import Guard
from groupmesh.server.http_routes import application
from groupmesh.server.serving import argument_parser, serve
from groupmesh_services.coordinator.connection import SENTINEL, connect
from groupmesh_services.coordinator.gauges import Gauges
from groupmesh_services.coordinator.rendezvous import Rendezvous
from groupmesh_services.coordinator.retention import Retention
from groupmesh_services.coordinator.runs import Runs
from groupmesh_services.coordinator.state import State
from groupmesh_services.coordinator.teams import Teams
from groupmesh_services.coordinator.training import Training
from groupmesh_services.coordinator.work import Work


async def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--storage", help="for teams and their runs: a folder, or s3://BUCKET/PREFIX"
    )
    parser.add_argument(
        "--models", nargs="+", default=[], help="the base models that runs may name"
    )
    parser.add_argument(
        "--teachers", nargs="*", default=[], help="further models that runs may only distil"
    )
    parser.add_argument(
        "--retain",
        nargs="*",
        default=[],
        metavar="KIND=DAYS",
        help="how long ended runs, their spare checkpoints and their media are kept",
    )
    arguments = parser.parse_args()
    retained = retention_seconds(arguments.retain)
    if not (url := os.environ.get("GROUPMESH_REDIS_URL")):
        raise UserError("GROUPMESH_REDIS_URL is not set")
    storage = object_store.location(arguments.storage) if arguments.storage else None
    object_store.fail_in_outages()  # Callers wait, and threads stay free for other work.
    if storage:
        with suppress(object_store.StoreUnavailable):  # Wrong credentials are said at once.
            await asyncio.to_thread(object_store.exists, storage / "teams.json")
        storage.mkdir(parents=True, exist_ok=True)
    state = State(connect(url), storage, arguments.models, arguments.teachers)
    guard = Guard(own_token(), state.registry.look_up)
    servicers = [service(state) for service in (Runs, Work, Training, Rendezvous, Teams)]
    jobs = [
        state.events.listen(),
        *([state.keep_restored(url.startswith(SENTINEL))] if storage else []),
    ]
    jobs += [Retention(state, retained).keep_sweeping()] if retained else []
    jobs += [state.registry.keep_fresh()] if state.registry.is_remote else []
    await serve(arguments, guard, application(guard, Gauges(state).refresh), servicers, *jobs)


run_service("coordinator", main)
