"""WorkService: what agent and reward workers call."""

import random
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from functools import partial

import grpc

from groupmesh.process import tracing
from groupmesh.process.run_logs import LINE_CHARACTERS, LINES_AT_ONCE
from groupmesh.server.names import check_run, check_team
from groupmesh.server.statuses import (
    REFUSALS,
    Context,
    Refusal,
    refusal_for,
    require,
    to_status,
)
from groupmesh.server.threads import in_thread
from groupmesh.v1 import work_pb2 as pb
from groupmesh.v1.types_pb2 import Group
from groupmesh.v1.work_pb2_grpc import WorkServiceServicer
from groupmesh_services.coordinator.plan import RunPlan
from groupmesh_services.coordinator.state import State, handling
from groupmesh_services.coordinator.store import QUEUES, ClaimedSlot, Submission

# An outage can cost a lease too, so a slot is blamed only after many workers have vanished on it.
MAX_EXPIRIES = 10
_MESSAGE_BYTES, _GROUPS_AT_ONCE = 2**20, 2**14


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
            slots = await self._state.events.wait_for(
                QUEUES[request.stage], lambda: self._lease(request), request.wait_seconds
            )
            plans = {run: await self._state.plan(run) for run in {s.lease.run for s in slots}}
            # Bulky groups are read one by one, as the caller takes them.
            response, size = pb.ClaimGroupsResponse(), 0
            for slot in slots:
                if claim := await self._claim(plans[slot.lease.run], slot):
                    response.claims.append(claim)
                    size += claim.ByteSize()
                if size > _MESSAGE_BYTES or (size and slot is slots[-1]):
                    yield response
                    response, size = pb.ClaimGroupsResponse(), 0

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
            require(
                len(request.requests) <= _GROUPS_AT_ONCE, f"give at most {_GROUPS_AT_ONCE:,} groups"
            )
            refusals = await self._submit(request.requests)
            return pb.BatchSubmitGroupsResponse(statuses=map(to_status, refusals))

    async def ReleaseLease(
        self, request: pb.ReleaseLeaseRequest, context: Context
    ) -> pb.ReleaseLeaseResponse:
        async with handling(context):
            lease = _checked(request.lease)
            if request.mistake and request.error and await self._store.is_unproven(lease):
                await self._state.finish(
                    lease.run, "", "failed", error=request.error[: 2**15], user_error=True
                )
            stored = await self._store.release(lease, failed=bool(request.error))
            if stored is not None:
                await self._give_up(lease, stored, request.error[: 2**15])
            return pb.ReleaseLeaseResponse()

    async def AppendLogs(
        self, request: pb.AppendLogsRequest, context: Context
    ) -> pb.AppendLogsResponse:
        async with handling(context):
            require(len(request.lines) <= LINES_AT_ONCE, f"give at most {LINES_AT_ONCE} lines")
            await self._store.log(
                check_run(request.run), [line[:LINE_CHARACTERS] for line in request.lines]
            )
            return pb.AppendLogsResponse()

    async def _lease(self, request: pb.ClaimGroupsRequest) -> list[ClaimedSlot]:
        slots: list[ClaimedSlot] = []
        runs = await self._store.active_runs(request.parent)
        random.shuffle(runs)  # So that no run is always served first.
        for run in runs:
            if room := request.limit - len(slots):
                slots += await self._store.claim(run, request.stage, room, request.lease_seconds)
        return slots

    async def _claim(self, plan: RunPlan, slot: ClaimedSlot) -> pb.Claim | None:
        lease = slot.lease
        try:
            stored = await plan.spill.unpacked(slot.stored)
        except FileNotFoundError:
            await self._store.forget(lease.run, lease.slot, slot.stored.SerializeToString())
            return None
        if slot.expiries >= MAX_EXPIRIES:
            reason = f"{slot.expiries} workers in a row vanished while they held it"
            await self._give_up(lease, stored, reason)
            return None
        group = plan.group_for(lease, stored)
        # Each attempt at sampling begins a trace, which then travels in the group.
        attributes = {"groupmesh.run": lease.run, "groupmesh.slot": group.slot}
        with tracing.span(f"claim to {QUEUES[lease.stage]}", group.traceparent, attributes) as span:
            group.traceparent = group.traceparent or span.traceparent
        return pb.Claim(lease=lease, group=group, policy=slot.policy, config_json=plan.config_json)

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
                route = partial((plan := plans[lease.run]).route, lease, request.group)
                is_bulky = request.ByteSize() > _MESSAGE_BYTES or index % 256 == 255
                destination, group = await in_thread(route) if is_bulky else route()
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
