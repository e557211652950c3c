"""Tinker's HTTP API. It keeps results until they are fetched, so a mesh has one replica of it."""

import asyncio

from groupmesh import rpc
from groupmesh.models.chat import ChatFormat, keep_torch_out
from groupmesh.models.files import locate_model, model_limits
from groupmesh.process.entry import run_service
from groupmesh.rpc.credentials import own_token
from groupmesh.server.access import Guard, asking
from groupmesh.server.http_routes import application
from groupmesh.server.serving import argument_parser, serve
from groupmesh.v1.adapters_pb2 import GetBaseModelRequest
from groupmesh.v1.adapters_pb2_grpc import AdapterServiceStub
from groupmesh_services.tinker.routes import Routes
from groupmesh_services.tinker.sampling import Sampler


async def main() -> None:
    parser = argument_parser(__doc__)
    for name in ("coordinator", "gateway", "shared-trainer"):
        parser.add_argument(f"--{name}", required=True, help="host:port")
    arguments = parser.parse_args()
    if not arguments.http:
        parser.error("--http is required")
    keep_torch_out()
    channel = rpc.connect(arguments.shared_trainer, token="")
    ours = AdapterServiceStub(rpc.signed(channel, own_token()))
    base = await rpc.call(ours.GetBaseModel, GetBaseModelRequest())
    folder = await asyncio.to_thread(locate_model, base.model, weights=False)
    context = min(model_limits(folder).context or base.max_tokens, base.max_tokens)
    sampler = Sampler(arguments.gateway, base.model, ChatFormat(folder), context)
    guard = Guard(own_token(), asking(arguments.coordinator))
    routes, app = Routes(guard, AdapterServiceStub(channel), base, sampler), application(guard)
    app.add_routes(routes.all())
    await serve(arguments, guard, app, [], routes.futures.keep_tidy())


run_service("tinker", main)
