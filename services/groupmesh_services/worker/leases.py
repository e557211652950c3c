"""The claim, renew and submit loop that agent and reward workers share."""

import argparse
import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import grpc
from prometheus_client import Counter

from groupmesh import rpc
from groupmesh.process import run_logs, tracing
from groupmesh.protocol.narration import word
from groupmesh.server.statuses import refusal_for, to_error, to_status
from groupmesh.v1 import work_pb2 as work
from groupmesh.v1.status_pb2 import Status
from groupmesh.v1.work_pb2_grpc import WorkServiceStub
from groupmesh_services.server.outbox import Outbox
from groupmesh_services.worker.run_cache import SetupError

log = logging.getLogger(__name__)
_WAIT_SECONDS = 5
_GROUPS = Counter("groupmesh_groups", "That a worker has ended", ["team", "stage", "outcome"])
Fill = Callable[[work.Claim], Awaitable[None]]
_Submission = tuple[work.SubmitGroupRequest, asyncio.Future[Status]]


def queue_jobs(
    arguments: argparse.Namespace, stage: work.Stage.ValueType, fill: Fill
) -> list[Coroutine[Any, Any, None]]:
    """Returns a worker's background jobs. With no coordinator, it only answers calls."""
    if not arguments.coordinator:
        return []
    stub = WorkServiceStub(rpc.connect(arguments.coordinator))
    return [
        LeaseWorker(
            stub, arguments.team, stage, fill, arguments.lease_seconds, arguments.capacity
        ).run(),
        run_logs.keep_sending(stub, "reward" if stage == work.STAGE_SCORE else "agent-loop"),
    ]


@dataclass
class LeaseWorker:
    """Runs `fill` on each claimed group, which it completes in place."""

    stub: WorkServiceStub
    team: str
    stage: work.Stage.ValueType
    fill: Fill
    lease_seconds: float
    capacity: int = 64
    _finished: Outbox[_Submission] = field(default_factory=Outbox, init=False)

    async def run(self) -> None:
        tasks: set[asyncio.Task[None]] = set()
        submitting = asyncio.create_task(self._keep_submitting())
        try:
            while True:
                if len(tasks) >= self.capacity:
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                tasks = {task for task in tasks if not task.done()}
                request = work.ClaimGroupsRequest(
                    parent=f"teams/{self.team}",
                    stage=self.stage,
                    limit=min(self.capacity - len(tasks), 1024),
                    lease_seconds=self.lease_seconds,
                    wait_seconds=_WAIT_SECONDS,
                )
                for reply in await rpc.collect(self.stub.ClaimGroups, request):
                    tasks.update(asyncio.create_task(self._hold(claim)) for claim in reply.claims)
        finally:
            if tasks:  # Or our own claim, not yet cancelled there, would take what we give back.
                await asyncio.sleep(0.2)
            for task in (*tasks, submitting):
                task.cancel()
            await asyncio.gather(*tasks, submitting, return_exceptions=True)

    async def _hold(self, claim: work.Claim) -> None:
        run_logs.current_run.set((lease := claim.lease).run)
        job = asyncio.create_task(self._complete(claim))
        try:
            while not (await asyncio.wait([job], timeout=lease.seconds / 3))[0]:
                await rpc.call(self.stub.RenewLease, work.RenewLeaseRequest(lease=lease))
            await job
        except grpc.aio.AioRpcError as error:
            log.info("slot %d of %s is lost: %s", lease.slot, lease.run, error.details())
        except asyncio.CancelledError:
            # On the way out, spare the next worker the wait for the lease to expire.
            with suppress(grpc.aio.AioRpcError):
                await self.stub.ReleaseLease(work.ReleaseLeaseRequest(lease=lease), timeout=1)
            raise
        finally:
            job.cancel()

    async def _complete(self, claim: work.Claim) -> None:
        lease, stage = claim.lease, word(work.Stage, self.stage)
        tracing.current_traceparent.set(claim.group.traceparent)
        try:
            await self.fill(claim)
            await self._submit(work.SubmitGroupRequest(lease=lease, group=claim.group))
            log.debug("slot %d of %s is accepted", lease.slot, lease.run)
            _GROUPS.labels(self.team, stage, "accepted").inc()
        except Exception as error:
            reason = rpc.reason_for(error)
            _GROUPS.labels(self.team, stage, "failed").inc()
            log.warning("slot %d of %s failed: %s", lease.slot, lease.run, reason)
            release = work.ReleaseLeaseRequest(lease=lease, error=reason)
            release.mistake = isinstance(error, SetupError)
            await rpc.call(self.stub.ReleaseLease, release)

    async def _submit(self, request: work.SubmitGroupRequest) -> None:
        outcome: asyncio.Future[Status] = asyncio.get_running_loop().create_future()
        self._finished.put((request, outcome), request.ByteSize())
        if (status := await outcome).code:
            raise to_error(status)

    async def _keep_submitting(self) -> None:
        while batch := await self._finished.take():
            request = work.BatchSubmitGroupsRequest(
                parent=f"teams/{self.team}", requests=[request for request, _ in batch]
            )
            try:
                statuses = (await rpc.call(self.stub.BatchSubmitGroups, request)).statuses
            except grpc.aio.AioRpcError as error:
                statuses = [to_status(refusal_for(error))] * len(batch)
            for (_, outcome), status in zip(batch, statuses, strict=True):
                if not outcome.cancelled():
                    outcome.set_result(status)
