"""RunService: what a client calls."""

import secrets
from collections.abc import AsyncIterator
from functools import partial

from groupmesh.v1 import runs_pb2 as pb
from groupmesh.v1.runs_pb2_grpc import RunServiceServicer
from groupmesh_services.coordinator.events import MAX_WAIT_SECONDS
from groupmesh_services.coordinator.state import State, check_run, handling, load_plan
from groupmesh_services.serving import Context


class Runs(RunServiceServicer):
    def __init__(self, state: State) -> None:
        self._state = state

    async def CreateRun(
        self, request: pb.CreateRunRequest, context: Context
    ) -> pb.CreateRunResponse:
        async with handling(context):
            name = check_run(f"{request.parent}/runs/{request.run_id}")
            plan = await load_plan(request.directory)
            request_id = request.request_id or secrets.token_hex(16)
            await self._state.store.create(name, request_id, request.directory, plan.config)
            return pb.CreateRunResponse(run=await self._state.run(name))

    async def GetRun(self, request: pb.GetRunRequest, context: Context) -> pb.GetRunResponse:
        async with handling(context):
            return pb.GetRunResponse(run=await self._state.run(request.name))

    async def WatchRun(
        self, request: pb.WatchRunRequest, context: Context
    ) -> AsyncIterator[pb.WatchRunResponse]:
        async def changed_from(last: pb.Run) -> pb.Run | None:
            run = await self._state.run(request.name)
            return run if run != last else None

        async with handling(context):
            last = pb.Run()
            while last.state not in (pb.RUN_STATE_SUCCEEDED, pb.RUN_STATE_FAILED):
                look = partial(changed_from, last)
                if run := await self._state.events.wait_for("run", look, MAX_WAIT_SECONDS):
                    last = run
                    yield pb.WatchRunResponse(run=run)
