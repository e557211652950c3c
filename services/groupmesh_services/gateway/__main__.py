"""The gateway."""

from prometheus_client import Gauge

from groupmesh.process.entry import run_service
from groupmesh.rpc.credentials import for_server, own_token
from groupmesh.server.access import Guard, asking
from groupmesh.server.http_routes import application
from groupmesh.server.serving import argument_parser, serve
from groupmesh_services.gateway.admin import Admin
from groupmesh_services.gateway.endpoint import Endpoint
from groupmesh_services.gateway.latest_policy import LatestPolicy
from groupmesh_services.gateway.pool import Pool
from groupmesh_services.gateway.router import Router
from groupmesh_services.gateway.servicer import MAX_REQUESTS, Gateway

_OPEN = Gauge("groupmesh_gateway_requests", "That wait or run", ["team"])
_WAITING = Gauge("groupmesh_gateway_waiting", "Requests that wait for room on an engine")
_ENGINES = Gauge("groupmesh_gateway_engines", "That can take requests")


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
    parser.add_argument("--coordinator", help="host:port, to check teams' tokens and report usage")
    parser.add_argument("--base-url", help="the endpoint as agents reach it (default: from --http)")
    parser.add_argument("--model", default="", help="for requests that name none (default: any)")
    arguments = parser.parse_args()
    pool = Pool(Router(arguments.margin), arguments.check_timeout)
    for address in arguments.engines:
        pool.add(address)
    coordinator = arguments.coordinator
    gateway = Gateway(pool, arguments.max_requests, arguments.model, coordinator)
    guard = Guard(own_token(), asking(coordinator) if coordinator else None)

    async def refresh() -> None:
        for team, count in gateway.admission.open.items():
            _OPEN.labels(team.removeprefix("teams/")).set(count)
        _WAITING.set(gateway.admission.open.total() - gateway.admission.running)
        _ENGINES.set(sum(member.state.available for member in pool.members.values()))

    scheme = "https" if for_server() else "http"
    base_url = arguments.base_url or (arguments.http and f"{scheme}://{arguments.http}/v1")
    endpoint = Endpoint(own_token(), base_url, guard, LatestPolicy(gateway, coordinator))
    app = application(guard, refresh)
    app.add_routes(endpoint.routes())
    try:
        jobs = pool.follow_dns(arguments.engines_dns), gateway.meter.keep_reporting(coordinator)
        await serve(
            arguments, guard, app, [gateway, Admin(pool, gateway.run_engines), endpoint], *jobs
        )
    finally:
        await pool.close()


run_service("gateway", main)
