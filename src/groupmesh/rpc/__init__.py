"""gRPC settings and habits that every process shares."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar, cast

import grpc

from groupmesh.errors import describe
from groupmesh.rpc import credentials

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 256 * 2**20
MESSAGE_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
_CHANNEL_OPTIONS = [
    *MESSAGE_OPTIONS,
    # Or a long error that is not one of our refusals would arrive as RESOURCE_EXHAUSTED.
    ("grpc.max_metadata_size", 2**20),
    # The default back-off grows to two minutes, which would outlast most outages.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # A pod comes back at another address, and by default a name is looked up once in 30 seconds.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.http2.max_pings_without_data", 0),
    # A proxy that is set for model downloads must not catch traffic inside the mesh.
    ("grpc.enable_http_proxy", 0),
]


class _Signed:
    """A channel whose calls carry a token. gRPC's own ways need TLS, or slow each call down."""

    def __init__(self, channel: Any, token: str) -> None:
        self._channel, self._metadata = channel, bearer(token)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._channel, name)
        if not name.startswith(("unary_", "stream_")):
            return found

        def method(*arguments: Any, **options: Any) -> Any:
            call = found(*arguments, **options)
            return lambda *given, metadata=(), **more: call(
                *given, metadata=(*metadata, *self._metadata), **more
            )

        return method

    async def __aenter__(self) -> "_Signed":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._channel.close()


def bearer(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),)


def connect(address: str, token: str | None = None, *, spread: bool = True) -> grpc.aio.Channel:
    """Opens a channel that balances over a name's addresses, or IPv4 addresses joined by commas.

    Calls carry this process's token, unless another is given. An empty one sends none.
    """
    return cast(grpc.aio.Channel, _open(grpc.aio, address, token, spread))


def signed(channel: grpc.aio.Channel, token: str) -> grpc.aio.Channel:
    """Returns a view of a channel that has no token, whose calls carry this one."""
    return cast(grpc.aio.Channel, _Signed(channel, token))


def connect_blocking(address: str, token: str | None = None) -> grpc.Channel:
    return cast(grpc.Channel, _open(grpc, address, token, spread=True))


def connect_outside(address: str) -> grpc.aio.Channel:
    """Opens a channel to a server outside the mesh, which gets neither our token nor our TLS."""
    # By default a server hangs up on a client that pings more than once in five minutes.
    options = [*_CHANNEL_OPTIONS, ("grpc.keepalive_time_ms", 360_000)]
    return grpc.aio.insecure_channel(address, options)


def _open(api: Any, address: str, token: str | None, spread: bool) -> Any:
    options = [
        *_CHANNEL_OPTIONS,
        ("grpc.keepalive_time_ms", 30_000),  # A machine that vanished closes no connection.
        ("grpc.lb_policy_name", "round_robin" if spread else "pick_first"),
    ]
    target = f"ipv4:{address}" if "," in address else address
    if name := os.environ.get("GROUPMESH_TLS_NAME"):  # Pods are reached by their addresses.
        options.append(("grpc.ssl_target_name_override", name))
    tls = credentials.for_client()
    channel = (
        api.secure_channel(target, tls, options) if tls else api.insecure_channel(target, options)
    )
    token = credentials.own_token() if token is None else token
    return _Signed(channel, token) if token else channel


def is_outage(error: Any) -> bool:
    """Returns whether a call's server is down. One that stops in mid-call cancels the call."""
    return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


@lru_cache(maxsize=64)
def _warn_of_outage(reason: str, minute: int) -> None:
    """Warns once a minute, however many calls wait."""
    log.warning("still waiting for a service: %s", reason)


async def outlast_outage(call: Callable[[], Awaitable[T]], *, busy_too: bool = False) -> T:
    """Repeats an idempotent call for as long as its server is unavailable."""
    delay, warn_at = 0.05, time.monotonic() + 10
    while True:
        try:
            return await call()
        except grpc.aio.AioRpcError as error:
            is_busy = busy_too and error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            if not is_outage(error) and not is_busy:
                raise
            if delay == 0.05:
                log.debug("waiting for a service: %s", error.details())
            elif not is_busy and time.monotonic() > warn_at:
                warn_at = math.inf
                _warn_of_outage(error.details() or "", int(time.monotonic() // 60))
        await asyncio.sleep(delay)
        delay = min(2 * delay, 0.5)


async def call(method: Callable[..., Any], request: object, **options: Any) -> Any:
    """Makes a unary call, waiting out any outage."""
    return await outlast_outage(lambda: method(request, **options))


async def collect(
    method: Callable[..., Any], request: object, *, busy_too: bool = False, **options: Any
) -> list[Any]:
    """Returns every response of a streaming call, which starts again if the stream breaks."""

    async def attempt() -> list[Any]:
        stream = method(request, **options)
        try:
            return [response async for response in stream]
        finally:
            stream.cancel()

    return await outlast_outage(attempt, busy_too=busy_too)


async def gather(work: Iterable[Awaitable[T]]) -> list[T]:
    """Awaits all of the work like asyncio.gather, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def reason_for(error: Exception) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        return error.details() or error.code().name
    return describe(error)


def trace_metadata(traceparent: str) -> tuple[tuple[str, str], ...]:
    return (("traceparent", traceparent),) if traceparent else ()


def incoming_traceparent(context: grpc.aio.ServicerContext[Any, Any]) -> str:
    values = (value for key, value in context.invocation_metadata() or () if key == "traceparent")
    return str(next(values, ""))
