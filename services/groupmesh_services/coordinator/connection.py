"""Connects to Redis, or to whichever server Sentinel says is its master."""

from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool

from groupmesh.errors import UserError

SENTINEL = "redis+sentinel://"
_CONNECTIONS = 64


class _WaitingPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Waits for a free connection, where Sentinel's own pool would fail."""


def connect(url: str) -> Redis:
    if not url.startswith(SENTINEL):
        return Redis.from_pool(BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS))
    parts = urlsplit(url)
    places = [place.rpartition(":") for place in parts.netloc.rpartition("@")[2].split(",")]
    if not parts.path[1:] or not all(host and port.isdigit() for host, _, port in places):
        raise UserError(
            f"GROUPMESH_REDIS_URL: write {SENTINEL}:PASSWORD@HOST:PORT,HOST:PORT/MASTER"
        )
    login: dict[str, Any] = {
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
    }
    sentinel = Sentinel(
        [(host, int(port)) for host, _, port in places],
        sentinel_kwargs=login | {"socket_timeout": 1, "socket_connect_timeout": 1},
    )
    master: Redis = sentinel.master_for(
        parts.path[1:],
        connection_pool_class=_WaitingPool,
        max_connections=_CONNECTIONS,
        socket_timeout=5,
        **login,
    )
    return master
