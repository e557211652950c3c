"""What every server does: health, reflection, and a drain on SIGTERM."""

import argparse
import asyncio
import logging
import signal
import sys
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from groupmesh import heartbeat
from groupmesh.errors import GroupmeshError
from groupmesh.rpc import MESSAGE_OPTIONS

log = logging.getLogger(__name__)
Context = grpc.aio.ServicerContext[Any, Any]
DRAIN_SECONDS = 10
_PINGS = [
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.http2.max_ping_strikes", 0),
]
# By default gRPC cancels calls once a thousand wait for the event loop, as a large step's do.
_BURSTS = [(f"grpc.server.max_pending_requests{kind}", 2**17) for kind in ("", "_hard_limit")]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--listen", default="127.0.0.1:0", help="host:port to serve on")
    return parser


def _register(server: grpc.aio.Server, servicer: object) -> Iterator[str]:
    """Finds the services from the servicer's generated base classes, and gives their names."""
    for base in (c for c in type(servicer).__mro__ if c.__module__.endswith("_pb2_grpc")):
        getattr(sys.modules[base.__module__], f"add_{base.__name__}_to_server")(servicer, server)
        yield f"groupmesh.v1.{base.__name__.removesuffix('Servicer')}"


async def start_server(address: str, *servicers: object) -> tuple[grpc.aio.Server, int]:
    # By default two gRPC servers can bind one port, and then share its traffic.
    server = grpc.aio.server(
        options=[*MESSAGE_OPTIONS, *_BURSTS, *_PINGS, ("grpc.so_reuseport", 0)]
    )
    names = [name for servicer in servicers for name in _register(server, servicer)]
    checker = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    for name in names:
        await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME], server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise GroupmeshError(f"cannot listen on {address}") from None
    await server.start()
    return server, port


async def _beat() -> None:
    """From the event loop, so that a blocked loop counts as frozen."""
    while True:
        heartbeat.beat()
        await asyncio.sleep(heartbeat.SECONDS)


async def serve(
    address: str, servicers: Sequence[object], *background: Coroutine[Any, Any, None]
) -> None:
    """Serves until SIGTERM or SIGINT, or until a background job fails."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    server, port = await start_server(address, *servicers)
    log.info("listening on %s:%d", address.rpartition(":")[0], port)
    jobs = [asyncio.create_task(job) for job in (stop.wait(), _beat(), *background)]
    done, running = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
    for job in running:
        job.cancel()
    await asyncio.gather(server.stop(DRAIN_SECONDS), *running, return_exceptions=True)
    for job in done:
        job.result()
