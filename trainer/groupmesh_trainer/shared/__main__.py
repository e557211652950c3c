"""The shared trainer."""

import asyncio
import importlib

from groupmesh import rpc
from groupmesh.config.shared_engine import engine_config
from groupmesh.formats.object_store import location
from groupmesh.process.entry import run_service
from groupmesh.rpc.credentials import own_token
from groupmesh.server.access import Guard, asking
from groupmesh.server.http_routes import application
from groupmesh.server.serving import argument_parser, serve
from groupmesh.v1.teams_pb2_grpc import TeamServiceStub
from groupmesh_trainer.shared.base import Base
from groupmesh_trainer.shared.device import Device
from groupmesh_trainer.shared.servicer import Adapters


async def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="as the engines have")
    parser.add_argument("--coordinator", required=True, help="host:port")
    parser.add_argument("--storage", required=True, help="the coordinator's")
    parser.add_argument("--max-tokens", type=int, default=8192, help="in one sequence")
    arguments = parser.parse_args()
    device, coordinator = Device(), rpc.connect(arguments.coordinator)
    given = engine_config(arguments.settings), location(arguments.storage), arguments.max_tokens
    base = await asyncio.get_running_loop().run_in_executor(device.thread, Base, *given)
    await asyncio.to_thread(importlib.import_module, "peft")  # Or the first adapter would wait.
    adapters, guard = (
        Adapters(base, device, coordinator),
        Guard(own_token(), asking(arguments.coordinator)),
    )
    jobs = (
        device.keep_working(),
        device.keep_reporting(TeamServiceStub(coordinator)),
        adapters.keep_tidy(),
    )
    await serve(arguments, guard, application(guard), [adapters], *jobs)


run_service("shared-trainer", main)
