"""WorkService: what agent and reward workers call."""

import random
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence

import grpc

from groupmesh.process import tracing
from groupmesh.server.names import check_run, check_team
from groupmesh.server.statuses import (
    REFUSALS,
    Context,
    Refusal,
    refusal_for,
    require,
    to_status,
)
from groupmesh.v1 import work_pb2 as pb
from groupmesh.v1.types_pb2 import Group
from groupmesh.v1.work_pb2_grpc import WorkServiceServicer
from groupmesh_services.coordinator.plan import RunPlan
from groupmesh_services.coordinator.state import State, handling
from groupmesh_services.coordinator.store import QUEUES, Submission
from groupmesh_services.server.outbox import in_batches

# An outage can cost a lease too, so a slot is blamed only after many workers have vanished on it.
MAX_EXPIRIES = 10


class Work(WorkServiceServicer):
    def __init__(self, state: State) -> None:
        self._state = state
        self._store = state.store

    async def ClaimGroups(
        self, request: pb.ClaimGroupsRequest, context: Context
    ) -> AsyncIterator[pb.ClaimGroupsResponse]:
        async with handling(context):
            check_team(request.parent)
            _check_terms(request.stage, request.lease_seconds)
            require(1 <= request.limit <= 1024, "limit must be from 1 to 1,024")
            claims = await self._state.events.wait_for(
                QUEUES[request.stage], lambda: self._claim(request), request.wait_seconds
            )
            async for batch in in_batches(claims, pb.Claim.ByteSize):
                yield pb.ClaimGroupsResponse(claims=batch)

    async def RenewLease(
        self, request: pb.RenewLeaseRequest, context: Context
    ) -> pb.RenewLeaseResponse:
        async with handling(context):
            if not await self._store.renew(_checked(request.lease)):
                raise _lost()
            return pb.RenewLeaseResponse()

    async def SubmitGroup(
        self, request: pb.SubmitGroupRequest, context: Context
    ) -> pb.SubmitGroupResponse:
        async with handling(context):
            (refusal,) = await self._submit([request])
            if refusal:
                raise refusal
            return pb.SubmitGroupResponse()

    async def BatchSubmitGroups(
        self, request: pb.BatchSubmitGroupsRequest, context: Context
    ) -> pb.BatchSubmitGroupsResponse:
        async with handling(context):
            check_team(request.parent)
            refusals = await self._submit(request.requests)
            return pb.BatchSubmitGroupsResponse(statuses=map(to_status, refusals))

    async def ReleaseLease(
        self, request: pb.ReleaseLeaseRequest, context: Context
    ) -> pb.ReleaseLeaseResponse:
        async with handling(context):
            lease = _checked(request.lease)
            stored = await self._store.release(lease, failed=bool(request.error))
            if stored is not None:
                await self._give_up(lease, stored, request.error)
            return pb.ReleaseLeaseResponse()

    async def _claim(self, request: pb.ClaimGroupsRequest) -> list[pb.Claim]:
        responses: list[pb.Claim] = []
        runs = await self._store.active_runs(request.parent)
        random.shuffle(runs)  # So that no run is always served first.
        for run in runs:
            if (room := request.limit - len(responses)) == 0:
                break
            if not (
                claims := await self._store.claim(run, request.stage, room, request.lease_seconds)
            ):
                continue
            plan = await self._state.plan(run)
            for claim in claims:
                try:
                    stored = await plan.spill.unpacked(claim.stored)
                except FileNotFoundError:
                    await self._store.forget(
                        run, claim.lease.slot, claim.stored.SerializeToString()
                    )
                    continue
                if claim.expiries >= MAX_EXPIRIES:
                    reason = f"{claim.expiries} workers in a row vanished while they held it"
                    await self._give_up(claim.lease, stored, reason)
                    continue
                group = plan.group_for(claim.lease, stored)
                # Each attempt at sampling begins a trace, which then travels in the group.
                attributes = {"groupmesh.run": run, "groupmesh.slot": group.slot}
                with tracing.span(
                    f"claim to {QUEUES[request.stage]}", group.traceparent, attributes
                ) as span:
                    group.traceparent = group.traceparent or span.traceparent
                responses.append(
                    pb.Claim(
                        lease=claim.lease,
                        group=group,
                        policy=claim.policy,
                        config_json=plan.config_json,
                    )
                )
        return responses

    async def _submit(self, requests: Sequence[pb.SubmitGroupRequest]) -> list[Refusal | None]:
        """Each run's groups are stored by one script, and so wait for the disk once."""
        refusals: list[Refusal | None] = [None] * len(requests)
        plans: dict[str, RunPlan] = {}
        routed: defaultdict[str, dict[int, Submission]] = defaultdict(dict)
        for index, request in enumerate(requests):
            try:
                lease = _checked(request.lease)
                if lease.run not in plans:
                    plans[lease.run] = await self._state.plan(lease.run)
                destination, group = (plan := plans[lease.run]).route(lease, request.group)
                packed = await plan.spill.packed(lease.slot, group)
                routed[lease.run][index] = lease, destination, packed
            except REFUSALS as error:
                refusals[index] = refusal_for(error)
        for run, submissions in routed.items():
            accepted = await self._store.submit(run, list(submissions.values()))
            for index, held in zip(submissions, accepted, strict=True):
                refusals[index] = None if held else _lost()
        return refusals

    async def _give_up(self, lease: pb.Lease, stored: Group, error: str) -> None:
        """A visible failed group fills the slot, so that its step can go ahead."""
        plan = await self._state.plan(lease.run)
        group = plan.group_for(lease, await plan.spill.unpacked(stored))
        group.error = error
        packed = await plan.spill.packed(lease.slot, group)
        await self._store.submit(lease.run, [(lease, "scored", packed)])


def _check_terms(stage: pb.Stage.ValueType, seconds: float) -> None:
    require(stage in QUEUES, "stage must be STAGE_SAMPLE or STAGE_SCORE")
    require(0 < seconds <= 3600, "a lease must last more than 0 and at most 3,600 seconds")


def _checked(lease: pb.Lease) -> pb.Lease:
    check_run(lease.run)
    _check_terms(lease.stage, lease.seconds)
    return lease


def _lost() -> Refusal:
    return Refusal(grpc.StatusCode.ABORTED, "the lease is no longer current")
