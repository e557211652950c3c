"""What the coordinator relies on in Redis and in its client."""

import asyncio

import pytest
from redis.asyncio import Redis

from groupmesh.local.redis_server import find_server
from groupmesh_services.coordinator.store import Store, _key


@pytest.mark.parametrize(
    ("version", "chosen"), [("6.0.16", "valkey-server"), ("10.0.1", "redis-server")]
)
def test_a_server_that_is_too_old_is_passed_over(version, chosen, tmp_path, monkeypatch):
    for name, number in {"redis-server": version, "valkey-server": "8.1.0"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho Server v={number} sha=00000000:0\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_server() == str(tmp_path / chosen)


async def test_a_step_may_take_longer_to_read_than_one_reply_may(redis_server):
    async def forward(reader, writer):
        while data := await reader.read(2**14):
            await asyncio.sleep(len(data) / 2**20)
            writer.write(data)
        writer.close()

    async def slow_link(reader, writer):
        replies, requests = await asyncio.open_connection(*redis_server.address.split(":"))
        await asyncio.gather(forward(reader, requests), forward(replies, writer))

    run, groups = "teams/t/runs/r", {slot: b"%02048d" % slot for slot in range(5, 805)}
    async with Redis.from_url(redis_server.url) as redis:
        await redis.hset(_key(run, "scored"), mapping=groups)
    async with await asyncio.start_server(slow_link, "127.0.0.1", 0) as link:
        address = f"127.0.0.1:{link.sockets[0].getsockname()[1]}"
        url = redis_server.url.replace(redis_server.address, address)
        async with Redis.from_url(url, socket_timeout=1) as redis:
            assert await Store(redis).read(run, range(5, 805)) == list(groups.values())
