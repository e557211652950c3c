"""The gateway."""

import asyncio

from groupmesh.entry import run_process
from groupmesh_services.gateway.servicer import Gateway
from groupmesh_services.serving import argument_parser, serve


async def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--engines", nargs="+", required=True, help="host:port of each engine")
    arguments = parser.parse_args()
    await serve(arguments.listen, [Gateway(arguments.engines)])


run_process(lambda: asyncio.run(main()))
