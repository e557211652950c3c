"""Every service's HTTP side: /healthz, and /metrics for Prometheus."""

import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import grpc
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from groupmesh.errors import GroupmeshError
from groupmesh.server.access import Guard
from groupmesh.server.statuses import Refusal
from groupmesh.v1.teams_pb2 import ROLE_ADMIN, ROLE_MONITOR

MAX_BODY_BYTES = 16 * 2**20
HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.FAILED_PRECONDITION: 400,
    grpc.StatusCode.OUT_OF_RANGE: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.UNIMPLEMENTED: 404,
    grpc.StatusCode.ABORTED: 503,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}
Refresh = Callable[[], Awaitable[None]]


def application(guard: Guard, refresh: Refresh | None = None) -> web.Application:
    """`refresh` sets the gauges before each scrape."""

    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def metrics(request: web.Request) -> web.Response:
        try:
            found = await guard.identify(request.headers.get("Authorization", ""))
            if found.role not in (ROLE_ADMIN, ROLE_MONITOR):
                raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "metrics need a monitor's token")
            if refresh:
                await refresh()
        except Refusal as refusal:
            return web.Response(status=HTTP_STATUS.get(refusal.code, 500), text=str(refusal))
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.get("/healthz", healthy), web.get("/metrics", metrics)])
    return app


@asynccontextmanager
async def serving_http(address: str, app: web.Application) -> AsyncIterator[int]:
    """Gives the port. It uses the certificate that gRPC does, and asks clients for none."""
    context = None
    if certificate := os.environ.get("GROUPMESH_TLS_CERT"):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificate, os.environ.get("GROUPMESH_TLS_KEY"))
    host, _, port = address.rpartition(":")
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=10)
    await runner.setup()
    try:
        try:
            await web.TCPSite(
                runner, host.strip("[]"), int(port), ssl_context=context, backlog=4096
            ).start()
        except (OSError, ValueError):
            raise GroupmeshError(f"cannot listen on {address}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
