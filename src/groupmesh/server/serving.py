"""What every server does: health, reflection, and a drain on SIGTERM."""

import argparse
import asyncio
import ipaddress
import logging
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from groupmesh.errors import GroupmeshError, UserError
from groupmesh.process import heartbeat
from groupmesh.rpc import MESSAGE_OPTIONS, credentials
from groupmesh.server.access import Guard
from groupmesh.server.http_routes import serving_http

log = logging.getLogger(__name__)
DRAIN_SECONDS = 10
_PINGS = [
    # By default a vanished client's call stays open for two hours.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.http2.max_ping_strikes", 0),
]
# By default gRPC cancels calls once a thousand wait for the event loop, as a large step's do.
_BURSTS = [(f"grpc.server.max_pending_requests{kind}", 2**17) for kind in ("", "_hard_limit")]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--listen", default="127.0.0.1:0", help="host:port to serve gRPC on")
    parser.add_argument("--http", help="host:port to serve /healthz and /metrics on")
    parser.add_argument(
        "--allow-anyone", action="store_true", help="serve beyond loopback with no token"
    )
    return parser


def _register(server: grpc.aio.Server, servicer: object) -> Iterator[str]:
    """Finds the services from the servicer's generated base classes, and gives their names."""
    for base in (c for c in type(servicer).__mro__ if c.__module__.endswith("_pb2_grpc")):
        getattr(sys.modules[base.__module__], f"add_{base.__name__}_to_server")(servicer, server)
        yield f"groupmesh.v1.{base.__name__.removesuffix('Servicer')}"


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refuse_if_open(address: str | None, advice: str = "") -> None:
    if address and not credentials.own_token() and not _is_loopback(address):
        raise UserError(f"anyone could use {address}. Set GROUPMESH_TOKEN{advice}")


async def start_server(
    address: str, *servicers: object, guard: Guard | None = None
) -> tuple[grpc.aio.Server, int]:
    # By default two gRPC servers can bind one port, and then share its traffic.
    server = grpc.aio.server(
        interceptors=[guard] if guard else None,
        options=[*MESSAGE_OPTIONS, *_BURSTS, *_PINGS, ("grpc.so_reuseport", 0)],
    )
    names = [name for servicer in servicers for name in _register(server, servicer)]
    checker = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    for name in names:
        await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME], server)
    try:
        tls = credentials.for_server()
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise GroupmeshError(f"cannot listen on {address}") from None
    await server.start()
    return server, port


async def _beat() -> None:
    """Sends heartbeats from the event loop, so that a blocked loop counts as frozen."""
    while True:
        heartbeat.beat()
        await asyncio.sleep(heartbeat.SECONDS)


async def serve(
    arguments: argparse.Namespace,
    guard: Guard,
    app: web.Application,
    servicers: Sequence[object],
    *background: Coroutine[Any, Any, None],
    on_port: Callable[[int], None] = lambda _: None,
) -> None:
    """Serves until SIGTERM or SIGINT, or until a background job fails."""
    is_open = not credentials.own_token()
    try:
        for address in () if arguments.allow_anyone else (arguments.listen, arguments.http):
            refuse_if_open(address, ", or pass --allow-anyone")
    except UserError:
        for unstarted in background:
            unstarted.close()
        raise
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving_http(arguments.http, app) if arguments.http else nullcontext():
        server, port = await start_server(
            arguments.listen, *servicers, guard=None if is_open else guard
        )
        on_port(port)
        log.info("listening on %s:%d", arguments.listen.rpartition(":")[0], port)
        jobs = [asyncio.create_task(job) for job in (stop.wait(), _beat(), *background)]
        done, running = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        for job in running:
            job.cancel()
        await asyncio.gather(server.stop(DRAIN_SECONDS), *running, return_exceptions=True)
    for job in done:
        job.result()
