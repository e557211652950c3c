"""A trainer host runs torchrun for one of a team's runs at a time. Beside that, it leads any
number of the team's runs whose adapters are in the shared trainer."""

import argparse
import asyncio
import importlib
import secrets
import signal
from collections.abc import Awaitable
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path

from groupmesh import rpc
from groupmesh.process import heartbeat, run_logs
from groupmesh.process.entry import run_process
from groupmesh.process.standby import RELEASED, wait_for_file
from groupmesh.rpc.credentials import own_token
from groupmesh.server.access import Guard, asking
from groupmesh.server.http_routes import application, serving_http
from groupmesh.server.serving import refuse_if_open
from groupmesh.v1.adapters_pb2 import GetBaseModelRequest, GetBaseModelResponse
from groupmesh.v1.adapters_pb2_grpc import AdapterServiceStub
from groupmesh.v1.training_pb2 import ClaimRunRequest
from groupmesh.v1.training_pb2_grpc import TrainingServiceStub
from groupmesh.v1.work_pb2_grpc import WorkServiceStub
from groupmesh_trainer.elastic.node import Node, start_torchrun
from groupmesh_trainer.elastic.place import STARTS, STEP, Place, Site


class Host:
    def __init__(self, site: Site, team: str, standby: int) -> None:
        """`standby` is the number of ranks that its first run will have here, if that is known."""
        self._site, self._team, self._standby = site, f"teams/{team}", standby
        self._stub = TrainingServiceStub(rpc.connect(site.coordinator))

    async def serve(self, shared_trainer: str | None) -> None:
        if not shared_trainer:
            return await self._one_at_a_time(None)
        trainer = AdapterServiceStub(rpc.connect(shared_trainer))
        # Now, so that no run waits for torch to be imported.
        loops = await asyncio.to_thread(importlib.import_module, "groupmesh_trainer.shared.loops")
        base = await rpc.call(trainer.GetBaseModel, GetBaseModelRequest())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._one_at_a_time(base))
            while True:
                place = await self._claim(base, shared=True)
                loop = loops.SharedLoop(place, trainer, base.dtype)
                tasks.create_task(_holding(place, loop.take_part()))

    async def _one_at_a_time(self, base: GetBaseModelResponse | None) -> None:
        early = None
        if self._standby:
            early = await start_torchrun(self._site, self._standby, {})
            await wait_for_file(Path(self._site.scratch or "", RELEASED))
        while True:
            place = await self._claim(base, shared=False)
            await _holding(place, Node(place, early).take_part())
            early = None

    async def _claim(self, base: GetBaseModelResponse | None, shared: bool) -> Place:
        request = ClaimRunRequest(
            parent=self._team, wait_seconds=30, shared_trainer=base, shared=shared
        )
        request.host = secrets.token_hex(8)
        while not (claim := await rpc.call(self._stub.ClaimRun, request)).run.name:
            pass
        return Place(self._stub, self._site, request.host, claim)


async def _holding(place: Place, work: Awaitable[None]) -> None:
    earlier = run_logs.current_run.set(place.run.name)
    try:
        await work
    except asyncio.CancelledError:
        await place.leave()
        raise
    finally:
        run_logs.current_run.reset(earlier)
        for gauge in (STEP, STARTS):
            gauge.remove(place.run.name)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("coordinator", "gateway", "agent-loop", "reward"):
        parser.add_argument(f"--{name}", required=True, help="host:port")
    parser.add_argument("--shared-trainer", help="host:port, if the mesh has one")
    parser.add_argument("--team", default="local", help="whose runs to train")
    parser.add_argument(
        "--local-address", default="127.0.0.1", help="by which other nodes know this one"
    )
    parser.add_argument("--scratch", help="a folder for temporary files")
    parser.add_argument("--http", help="host:port to serve /healthz and /metrics on")
    parser.add_argument("--standby", type=int, default=0, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    refuse_if_open(arguments.http)
    site = Site(*(getattr(arguments, field.name) for field in fields(Site)))
    heartbeat.beat_from_a_thread()
    host = Host(site, arguments.team, arguments.standby)
    hosting = asyncio.create_task(host.serve(arguments.shared_trainer))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, hosting.cancel)
    sending = asyncio.create_task(
        run_logs.keep_sending(WorkServiceStub(rpc.connect(site.coordinator)), "trainer")
    )
    app = application(Guard(own_token(), asking(site.coordinator), arguments.team))
    async with serving_http(arguments.http, app) if arguments.http else nullcontext():
        await asyncio.wait([hosting])
    sending.cancel()
    if not hosting.cancelled():
        error = hosting.exception()
        raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error or SystemExit()


run_process("trainer", lambda: asyncio.run(main()))
