"""The gateway."""

from groupmesh.entry import run_service
from groupmesh_services.gateway.admin import Admin
from groupmesh_services.gateway.pool import Pool
from groupmesh_services.gateway.router import Router
from groupmesh_services.gateway.servicer import MAX_REQUESTS, Gateway
from groupmesh_services.serving import argument_parser, serve


async def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--engines", nargs="+", default=[], help="host:port of each engine")
    parser.add_argument(
        "--engines-dns", nargs="+", default=[], help="host:port, with an address for each"
    )
    parser.add_argument(
        "--margin", type=float, default=2, help="the extra load at which a session moves"
    )
    parser.add_argument(
        "--max-requests", type=int, default=MAX_REQUESTS, help="waiting and running"
    )
    parser.add_argument(
        "--check-timeout", type=float, default=10, help="seconds until an engine is frozen"
    )
    arguments = parser.parse_args()
    pool = Pool(Router(arguments.margin), arguments.check_timeout)
    for address in arguments.engines:
        pool.add(address)
    try:
        servicers = [Gateway(pool, arguments.max_requests), Admin(pool)]
        await serve(arguments.listen, servicers, pool.follow_dns(arguments.engines_dns))
    finally:
        await pool.close()


run_service("gateway", main)
