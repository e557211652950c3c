"""A trainer host takes a place in one of a team's runs at a time, and runs torchrun for it."""

import argparse
import asyncio
import secrets
import signal
from contextlib import suppress

import grpc

from groupmesh import rpc
from groupmesh.process import heartbeat
from groupmesh.process.entry import run_process
from groupmesh.v1.training_pb2 import ClaimRunRequest, KeepRunRequest
from groupmesh.v1.training_pb2_grpc import TrainingServiceStub
from groupmesh_trainer.elastic.node import Node, Site

_SERVICES = ("gateway", "agent-loop", "reward")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("coordinator", *_SERVICES):
        parser.add_argument(f"--{name}", required=True, help="host:port")
    parser.add_argument("--team", default="local", help="whose runs to train")
    parser.add_argument(
        "--local-address", default="127.0.0.1", help="by which other nodes know this one"
    )
    parser.add_argument("--scratch", help="a folder for temporary files")
    arguments = parser.parse_args()
    services = [f"--{name}={getattr(arguments, name.replace('-', '_'))}" for name in _SERVICES]
    site = Site(
        secrets.token_hex(8),
        arguments.coordinator,
        services,
        arguments.local_address,
        arguments.scratch,
    )
    stub = TrainingServiceStub(rpc.connect(arguments.coordinator))
    heartbeat.beat_from_a_thread()

    async def host() -> None:
        request = ClaimRunRequest(parent=f"teams/{arguments.team}", wait_seconds=30, host=site.host)
        while True:
            claim = await rpc.call(stub.ClaimRun, request)
            if not claim.run.name:
                continue
            try:
                await Node(stub, site, claim).take_part()
            except asyncio.CancelledError:
                leaving = KeepRunRequest(
                    run=claim.run.name, host=site.host, launch=claim.launch, leave=True
                )
                with suppress(grpc.aio.AioRpcError):
                    await stub.KeepRun(leaving, timeout=1)
                raise

    hosting = asyncio.create_task(host())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, hosting.cancel)
    await asyncio.wait([hosting])
    if not hosting.cancelled():
        hosting.result()


run_process("trainer", lambda: asyncio.run(main()))
