"""Makes rank 0's calls to the coordinator and the gateway, as plain blocking methods."""

import asyncio
import secrets
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import grpc

from groupmesh import rpc
from groupmesh.data.slots import Progress
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.v1 import training_pb2 as pb
from groupmesh.v1.engines_pb2 import SetAsleepRequest
from groupmesh.v1.engines_pb2_grpc import GatewayServiceStub
from groupmesh.v1.training_pb2_grpc import TrainingServiceStub
from groupmesh.v1.types_pb2 import Group, PolicyVersion
from groupmesh_trainer.loop.accounting import TooManyFailures

T = TypeVar("T")


class Fenced(Exception):
    """Another trainer has attached, the run has ended, or Redis has lost it."""


async def _connected(address: str) -> grpc.aio.Channel:
    return rpc.connect(address)


class Link:
    def __init__(
        self,
        coordinator: str,
        run: str,
        gateway: str,
        own_engines: bool = False,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """The calls run on `loop`, which is another thread's. Without one, a thread is started."""
        self.run = run
        self.attempt = secrets.token_hex(4)
        self._token = secrets.token_hex(16)
        self._attached = False
        self._loop = loop or asyncio.new_event_loop()
        if not loop:
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._channel = self.start(_connected(coordinator)).result()
        self._stub = TrainingServiceStub(self._channel)
        self._gateway, self._own_engines = gateway, own_engines

    def attach(self) -> int:
        """Returns a number that is higher than every earlier attempt's."""
        request = pb.AttachRequest(run=self.run, token=self._token)
        number: int = self._wait(rpc.call(self._stub.Attach, request)).number
        self._attached = True
        return number

    def sync(
        self,
        policy: PolicyVersion,
        now: Progress,
        saved: Progress,
        metrics: Mapping[str, float],
        rows: Mapping[int, int],
    ) -> None:
        request = pb.SyncRequest(
            run=self.run,
            token=self._token,
            policy=policy,
            checkpoint_step=saved.step,
            rows=rows,
            passed_over=now.passed_over,
            checkpoint_passed_over=min(saved.passed_over, default=None),
        )
        request.metrics.update(metrics)
        self._wait(rpc.call(self._stub.Sync, request))

    def read(self, now: Progress, wait_seconds: float) -> list[Group]:
        """Returns the next step's groups, or none."""
        request = pb.ReadBatchRequest(
            run=self.run, step=now.step + 1, wait_seconds=wait_seconds, passed_over=now.passed_over
        )
        replies = self._wait(rpc.collect(self._stub.ReadBatch, request))
        return [group for reply in replies for group in reply.groups]

    def set_engines(self, asleep: bool) -> None:
        request = SetAsleepRequest(asleep=asleep, run=self.run if self._own_engines else "")

        async def call() -> None:
            async with rpc.connect(self._gateway) as channel:
                await rpc.call(GatewayServiceStub(channel).SetAsleep, request)

        self._wait(call())

    def finish(self, error: str = "", user_error: bool = False, reject: bool = False) -> None:
        token = self._token if self._attached else ""
        request = pb.FinishRunRequest(
            run=self.run, error=error, user_error=user_error, token=token, reject_groups=reject
        )
        self._wait(rpc.call(self._stub.FinishRun, request))

    def fail(self, error: GroupmeshError) -> None:
        self.finish(str(error), isinstance(error, UserError), isinstance(error, TooManyFailures))

    def close(self) -> None:
        self.start(self._channel.close()).result()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        try:
            return self.start(call).result()
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.ABORTED, grpc.StatusCode.NOT_FOUND):
                raise Fenced(error.details()) from None
            raise
