"""An agent-loop runner in this process, in front of a scripted model in another."""

import asyncio
import multiprocessing
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.local.ports import Ports
from groupmesh.server.serving import start_server
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.types_pb2 import PolicyVersion, Prompt, Sampling
from groupmesh_services.agent_loop.runner import EpisodeRunner, GroupSpec


def _serve(address: str, make: Callable[[], Any]) -> None:
    async def forever() -> None:
        server, _ = await start_server(address, make())
        await server.wait_for_termination()

    asyncio.run(forever())


@asynccontextmanager
async def served(make: Callable[[], Any]) -> AsyncIterator[str]:
    """Gives the address of a process that serves what `make` returns."""
    ports = Ports()
    address = ports.reserve()
    process = multiprocessing.get_context("spawn").Process(
        target=_serve, args=(address, make), daemon=True
    )
    process.start()
    try:
        async with rpc.connect(address) as channel:
            await channel.channel_ready()
        yield address
    finally:
        process.kill()
        ports.release()


@asynccontextmanager
async def runner_for(folder: Path, address: str, **settings: Any) -> AsyncIterator[EpisodeRunner]:
    given = {"output_dir": "run", "data": {"train": "unused"}, **settings}
    config = Config.model_validate(given, context={"folder": folder})
    async with rpc.connect(address) as channel:
        runner = await EpisodeRunner.start(config, GenerationServiceStub(channel))
        try:
            yield runner
        finally:
            await runner.close()


def task_of(text: str, tokens: int) -> GroupSpec:
    prompt = Prompt(messages=[{"role": "user", "content": text}])
    return GroupSpec(
        prompt, Sampling(temperature=1, top_p=1, max_tokens=tokens), PolicyVersion(), 1, "", ""
    )
