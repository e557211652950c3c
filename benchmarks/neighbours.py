"""Red's steps in 15 seconds, alone and while blue floods the same mesh. It uses a tiny model."""

import asyncio
import itertools
import json
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import aiohttp
import grpc

from groupmesh import rpc
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh_services.server.multiplex import ManyStub
from tests.shared_mesh.conftest import SharedMesh, started
from tests.support.commands import Project, wait_for
from tests.support.models import make_model

SECONDS = 15


async def steps_during(mesh: SharedMesh, load: Callable[[], Awaitable[object]], count: int) -> int:
    """Blue keeps `count` of its requests open."""

    async def repeat() -> None:
        while True:
            await load()

    client, tasks = mesh.client("red"), [asyncio.create_task(repeat()) for _ in range(count)]
    await asyncio.sleep(1)
    before = (await asyncio.to_thread(client.get, "main")).step
    await asyncio.sleep(SECONDS)
    after = (await asyncio.to_thread(client.get, "main")).step
    for task in tasks:
        assert task.cancel(), task.exception()
    return int(after - before)


async def measure(mesh: SharedMesh) -> bool:
    token, chance, seeds = mesh.token("blue.member"), random.Random(0), itertools.count()
    stub = ManyStub(GenerationServiceStub(rpc.connect(mesh.gateway, token)))
    rest = [chance.randrange(5, 90) for _ in range(4000)]

    def generate(length: int, tokens: int) -> Callable[[], Awaitable[object]]:
        def call() -> Awaitable[object]:
            ids = [chance.randrange(5, 90) for _ in range(4)] + rest[4:length]
            sampling = {"temperature": 1, "top_p": 1, "max_tokens": tokens}
            request = GenerateRequest(token_ids=ids, sampling=sampling, seed=next(seeds))
            return rpc.collect(stub.Generate, request)

        return call

    alone, fair = await steps_during(mesh, generate(8, 1), 0), True
    print(f"Red alone: {alone} steps in {SECONDS} s. Its fair share beside blue is half of that")
    for name, load, count in (
        ("100 prompts of 4,000 tokens", generate(4000, 1), 100),
        ("2,000 short requests", generate(8, 16), 2000),
    ):
        steps = await steps_during(mesh, load, count)
        print(f"  with {name}: {steps}, {2 * steps / alone:.0%} of its share (target 90%)")
        fair &= 2 * steps / alone >= 0.9

    asked = {"model": "main", "messages": [{"role": "user", "content": "Hi"}]}
    tool = {"type": "function", "function": {"name": "f", "description": "a b " * (15 * 2**18)}}
    chats = {
        "a 2 MB message": asked | {"messages": [{"role": "user", "content": "a b " * 2**19}]},
        "a 15 MB tool": asked | {"tools": [tool]},
    }
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as http:
        for name, body in {"a short chat": asked | {"max_tokens": 1}, **chats}.items():
            content, began = json.dumps(body).encode(), time.monotonic()
            async with http.post(f"{mesh.base_url}/chat/completions", data=content) as reply:
                print(f"  {name}: {reply.status} after {time.monotonic() - began:.2f} s")
    call = rpc.connect(mesh.gateway, token).unary_stream("/groupmesh.v1.GenerationService/Generate")
    began = time.monotonic()
    with suppress(grpc.aio.AioRpcError):
        await (stream := call(b"\x0a\x80\x80\x80\x1e" + b"\x05" * (60 * 2**20))).read()
    print(f"  60 MiB of ids: {(await stream.code()).name} after {time.monotonic() - began:.2f} s")
    return fair


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = make_model((folder := Path(scratch)) / "model", max_position_embeddings=32768)
        project = Project(folder / "project", model, trainer__steps=10**6)
        with started(folder, model, "--team=red", "--team=blue", "--port=0") as mesh:
            mesh.client("blue").submit(project.config, ["trainer.steps=1"], run_id="main")
            mesh.client("red").submit(project.config, run_id="main")
            wait_for(
                lambda: (
                    mesh.client("red").get("main").step > 5 and mesh.client("blue").get("main").step
                )
            )
            raise SystemExit(not asyncio.run(measure(mesh)))


if __name__ == "__main__":
    main()
