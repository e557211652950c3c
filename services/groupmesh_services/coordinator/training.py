"""TrainingService: what trainers and their hosts call."""

from collections.abc import AsyncIterator

import grpc

from groupmesh.v1 import training_pb2 as pb
from groupmesh.v1.training_pb2_grpc import TrainingServiceServicer
from groupmesh_services.coordinator.state import State, check_run, check_team, handling
from groupmesh_services.server.outbox import in_batches
from groupmesh_services.server.statuses import Context, Refusal, require


class Training(TrainingServiceServicer):
    def __init__(self, state: State) -> None:
        self._state = state
        self._store = state.store

    async def ClaimRun(self, request: pb.ClaimRunRequest, context: Context) -> pb.ClaimRunResponse:
        async def claim() -> pb.ClaimRunResponse | None:
            for name in sorted(await self._store.active_runs(request.parent)):
                if launch := await self._store.claim_run(name, request.host):
                    return pb.ClaimRunResponse(run=await self._state.run(name), launch=launch)
            return None

        async with handling(context):
            check_team(request.parent)
            require(request.host, "host is required")
            claimed = await self._state.events.wait_for("run", claim, request.wait_seconds)
            return claimed or pb.ClaimRunResponse()

    async def KeepRun(self, request: pb.KeepRunRequest, context: Context) -> pb.KeepRunResponse:
        async with handling(context):
            run = check_run(request.run)
            step = await self._store.keep_run(run, request.host, request.launch, request.leave)
            _require_current(step is not None)
            return pb.KeepRunResponse(step=step or 0)

    async def Attach(self, request: pb.AttachRequest, context: Context) -> pb.AttachResponse:
        async with handling(context):
            await self._state.run(request.run)
            require(request.token, "token is required")
            _require_current(await self._store.attach(request.run, request.token))
            return pb.AttachResponse()

    async def Sync(self, request: pb.SyncRequest, context: Context) -> pb.SyncResponse:
        async with handling(context):
            step = request.policy.step
            require(0 <= request.checkpoint_step <= step, "the checkpoint is ahead of the policy")
            plan = await self._state.plan(request.run)
            saved, window = plan.slots_through(request.checkpoint_step), plan.window(step)
            rows = dict(request.rows)
            require(all(0 <= row < len(plan.rows) for row in rows.values()), "there is no such row")
            _require_current(
                await self._store.sync(
                    request.run, request.token, request.policy, request.metrics, saved, window, rows
                )
            )
            return pb.SyncResponse()

    async def ReadBatch(
        self, request: pb.ReadBatchRequest, context: Context
    ) -> AsyncIterator[pb.ReadBatchResponse]:
        async with handling(context):
            plan = await self._state.plan(request.run)
            require(1 <= request.step <= plan.config.trainer.steps, "the run has no such step")
            slots = plan.slots_of(request.step)
            groups = await self._state.events.wait_for(
                "scored", lambda: self._store.read(request.run, slots), request.wait_seconds
            )
            async for batch in in_batches(groups, len):
                response = pb.ReadBatchResponse()
                for stored in batch:
                    response.groups.add().MergeFromString(stored)
                yield response

    async def FinishRun(
        self, request: pb.FinishRunRequest, context: Context
    ) -> pb.FinishRunResponse:
        async with handling(context):
            _require_current(
                await self._state.finish(
                    request.run,
                    request.token,
                    "failed" if request.error else "succeeded",
                    error=request.error,
                    user_error=request.user_error,
                    reject=request.reject_groups,
                )
            )
            return pb.FinishRunResponse()


def _require_current(current: bool) -> None:
    if not current:
        raise Refusal(grpc.StatusCode.ABORTED, "the run has ended, or has another trainer")
