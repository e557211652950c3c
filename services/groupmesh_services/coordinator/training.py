"""TrainingService: what trainers and their hosts call."""

import re
from collections.abc import AsyncIterator

import grpc

from groupmesh.config.sharing import needs_own_trainer
from groupmesh.server.access import peer_host
from groupmesh.server.names import check_run, check_team
from groupmesh.server.statuses import Context, Refusal, require
from groupmesh.v1 import training_pb2 as pb
from groupmesh.v1.runs_pb2 import RUN_STATE_PENDING, RUN_STATE_RUNNING, Run
from groupmesh.v1.training_pb2_grpc import TrainingServiceServicer
from groupmesh.v1.types_pb2 import Group
from groupmesh_services.coordinator.plan import RunPlan
from groupmesh_services.coordinator.state import State, config_of, handling
from groupmesh_services.coordinator.store import MAX_OPEN_SLOTS
from groupmesh_services.server.outbox import in_batches


class Training(TrainingServiceServicer):
    def __init__(self, state: State) -> None:
        self._state = state
        self._store = state.store

    async def ClaimRun(self, request: pb.ClaimRunRequest, context: Context) -> pb.ClaimRunResponse:
        async def is_wanted(name: str) -> bool:
            if not request.HasField("shared_trainer"):
                return True
            run = await self._store.get(name)
            if not run or not self._state.storage.holds(run.directory):
                return not request.shared
            reason = needs_own_trainer(config_of(run.config_json), request.shared_trainer)
            return request.shared != bool(reason)

        async def claim() -> pb.ClaimRunResponse | None:
            for name in sorted(await self._store.active_runs(request.parent)):
                if await is_wanted(name) and (
                    launch := await self._store.claim_run(name, request.host)
                ):
                    run = await self._state.run(name)
                    return pb.ClaimRunResponse(
                        run=run, launch=launch, own_engines=self._has_own(run)
                    )
            return None

        async with handling(context):
            check_team(request.parent)
            require(0 < len(request.host) <= 200, "host is required, of up to 200 characters")
            claimed = await self._state.events.wait_for("run", claim, request.wait_seconds)
            return claimed or pb.ClaimRunResponse()

    async def KeepRun(self, request: pb.KeepRunRequest, context: Context) -> pb.KeepRunResponse:
        async with handling(context):
            run = check_run(request.run)
            ports, token = request.engine_ports, request.engine_token
            require(
                len(ports) <= 256 and all(0 < port < 65536 for port in ports), "a port is wrong"
            )
            require(len(request.host) <= 200, "host is too long")
            require(re.fullmatch("[0-9A-Za-z]{0,199}", token), "engine_token is not a token")
            # Only the caller's own host, or a team could send the gateway anywhere.
            own = (pb.RunEngine(address=f"{peer_host(context)}:{p}", token=token) for p in ports)
            engines = pb.ListRunEnginesResponse(engines=own).SerializeToString()
            step = await self._store.keep_run(
                run, request.host, request.launch, request.leave, engines
            )
            _require_current(step is not None)
            return pb.KeepRunResponse(step=step or 0)

    async def ListRunEngines(
        self, request: pb.ListRunEnginesRequest, context: Context
    ) -> pb.ListRunEnginesResponse:
        async with handling(context):
            run = await self._state.run(request.run)
            require(self._has_own(run), "shared engines take only adapters")
            if run.state not in (RUN_STATE_PENDING, RUN_STATE_RUNNING):
                reason = (
                    "the run has ended, and its engines with it. Download it to use its weights"
                )
                raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, reason)
            # Serialized messages that are joined read as one, with all their entries.
            return pb.ListRunEnginesResponse.FromString(
                b"".join(await self._store.engines(run.name))
            )

    async def Attach(self, request: pb.AttachRequest, context: Context) -> pb.AttachResponse:
        async with handling(context):
            await self._state.run(request.run)
            require(0 < len(request.token) <= 200, "token is required, of up to 200 characters")
            _require_current(bool(number := await self._store.attach(request.run, request.token)))
            return pb.AttachResponse(number=number)

    async def Sync(self, request: pb.SyncRequest, context: Context) -> pb.SyncResponse:
        async with handling(context):
            step = request.policy.step
            require(0 <= request.checkpoint_step <= step, "the checkpoint is ahead of the policy")
            plan = await self._state.plan(request.run)
            passed_over, window = plan.progress(step, request.passed_over).open()
            saved = plan.slots_through(request.checkpoint_step)
            if request.HasField("checkpoint_passed_over"):
                saved = min(saved, max(request.checkpoint_passed_over, 0))
            require(
                request.policy.ByteSize() < 2**19 and len(request.metrics) < 2**14,
                "the policy or the metrics are too large",
            )
            # Not the window's size: a curriculum chooses past the run's last step too.
            require(len(request.rows) <= MAX_OPEN_SLOTS, "rows has more than can be open")
            rows = dict(request.rows)
            require(all(0 <= row < len(plan.rows) for row in rows.values()), "there is no such row")
            _require_current(
                await self._store.sync(
                    request.run,
                    request.token,
                    request.policy,
                    request.metrics,
                    saved,
                    window,
                    rows,
                    request.checkpoint_step,
                    passed_over,
                )
            )
            await plan.spill.free(saved)
            return pb.SyncResponse()

    async def ReadBatch(
        self, request: pb.ReadBatchRequest, context: Context
    ) -> AsyncIterator[pb.ReadBatchResponse]:
        async with handling(context):
            plan = await self._state.plan(request.run)
            require(1 <= request.step <= plan.config.trainer.steps, "the run has no such step")
            choice = plan.progress(request.step - 1, request.passed_over).candidates()
            size = plan.config.rollout.prompts_per_step

            async def read() -> list[bytes]:
                slots = await self._store.choose(request.run, request.step, size, *choice)
                return await self._store.read(request.run, slots)

            groups = await self._state.events.wait_for("scored", read, request.wait_seconds)
            async for batch in in_batches(groups, len):
                response = pb.ReadBatchResponse()
                for stored in batch:
                    (group := response.groups.add()).MergeFromString(stored)
                    if group.file:  # It is bulky, so it ends a message.
                        group.CopyFrom(await self._unpacked(request.run, plan, group))
                        yield response
                        response = pb.ReadBatchResponse()
                if response.groups:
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
                    error=request.error[: 2**15],
                    user_error=request.user_error,
                    reject=request.reject_groups,
                )
            )
            return pb.FinishRunResponse()

    def _has_own(self, run: Run) -> bool:
        """Tells if the run's hosts start engines for it."""
        config = config_of(run.config_json)
        is_whole = config.needs_engine and not config.trainer.lora
        return is_whole and self._state.storage.holds(run.directory)

    async def _unpacked(self, run: str, plan: RunPlan, stored: Group) -> Group:
        try:
            return await plan.spill.unpacked(stored)
        except FileNotFoundError:
            await self._store.forget(run, stored.slot, stored.SerializeToString())
            raise Refusal(
                grpc.StatusCode.UNAVAILABLE, f"slot {stored.slot} is sampled again"
            ) from None


def _require_current(current: bool) -> None:
    if not current:
        raise Refusal(grpc.StatusCode.ABORTED, "the run has ended, or has another trainer")
