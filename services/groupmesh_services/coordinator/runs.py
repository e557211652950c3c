"""RunService: what a client calls."""

import asyncio
import hashlib
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from grpc import StatusCode

from groupmesh import rpc
from groupmesh.process import tracing
from groupmesh.process.run_logs import LINES_AT_ONCE
from groupmesh.runs.transfer import READABLE
from groupmesh.server.access import caller
from groupmesh.server.names import check_run, check_team
from groupmesh.server.statuses import Context, Refusal, require
from groupmesh.server.threads import in_thread
from groupmesh.v1 import runs_pb2 as pb
from groupmesh.v1.runs_pb2_grpc import RunServiceServicer
from groupmesh_services.coordinator.events import MAX_WAIT_SECONDS
from groupmesh_services.coordinator.run_files import list_files, read_file
from groupmesh_services.coordinator.staging import install
from groupmesh_services.coordinator.state import ACTIVE, State, handling
from groupmesh_services.coordinator.storage import over_quota
from groupmesh_services.coordinator.uploads import Room, receive
from groupmesh_services.server.outbox import in_batches

_PAGE, _PAGE_BYTES, _SPEC_CHARACTERS = 100, 2**23, 2**20


class Runs(RunServiceServicer):
    def __init__(self, state: State) -> None:
        self._state, self._store, self._storage = state, state.store, state.storage
        self._room, self._audit = Room(state), state.audit.noting

    async def UploadFile(
        self, requests: AsyncIterator[pb.UploadFileRequest], context: Context
    ) -> pb.UploadFileResponse:
        async with handling(context):
            first = await anext(requests := aiter(requests), pb.UploadFileRequest())
            async with self._audit(
                context, "UploadFile", f"{first.parent}/files/{first.folder}/{first.name}"
            ):
                path = self._storage.upload(check_team(first.parent), first.folder, first.name)
                async with self._room.reserved(first.parent, first.size):
                    await receive(first, requests, path)
            return pb.UploadFileResponse(path=f"{first.folder}/{first.name}")

    async def CreateRun(
        self, request: pb.CreateRunRequest, context: Context
    ) -> pb.CreateRunResponse:
        async with handling(context), self._audit(context, "CreateRun", request.parent) as entry:
            require(len(request.request_id) <= 200, "request_id is too long")
            require(len(request.config_json) <= _SPEC_CHARACTERS, "config_json is above 1 MiB")
            request_id = request.request_id or secrets.token_hex(16)
            run_id = request.run_id or f"run-{hashlib.sha256(request_id.encode()).hexdigest()[:12]}"
            name = entry["target"] = check_run(f"{check_team(request.parent)}/runs/{run_id}")
            with tracing.span(
                "create run", rpc.incoming_traceparent(context), {"groupmesh.run": name}
            ):
                if request.directory:
                    if not caller().is_admin:
                        raise Refusal(
                            StatusCode.PERMISSION_DENIED, "only an admin may name a directory"
                        )
                    await self._state.create(
                        name, request_id, request.directory, request.states_only
                    )
                else:
                    await asyncio.shield(self._submit(name, request, request_id))
            return pb.CreateRunResponse(run=await self._state.run(name))

    async def GetRun(self, request: pb.GetRunRequest, context: Context) -> pb.GetRunResponse:
        async with handling(context):
            return pb.GetRunResponse(run=await self._state.described(request.name))

    async def ListRuns(self, request: pb.ListRunsRequest, context: Context) -> pb.ListRunsResponse:
        async with handling(context):
            require(request.page_size >= 0, "page_size is negative")
            size = min(request.page_size or _PAGE, 10 * _PAGE)
            names = await self._store.runs(check_team(request.parent), request.page_token, size + 1)
            page, room = pb.ListRunsResponse(), _PAGE_BYTES
            for count, name in enumerate(names[:size], 1):
                if run := await self._store.get(name):
                    page.runs.append(run)
                    room -= run.ByteSize()
                if names[count:] and (count == size or room < 0):
                    page.next_page_token = name
                    break
            return page

    async def CancelRun(
        self, request: pb.CancelRunRequest, context: Context
    ) -> pb.CancelRunResponse:
        async with handling(context), self._audit(context, "CancelRun", request.name):
            await self._state.finish(request.name, "", "cancelled")
            return pb.CancelRunResponse(run=await self._state.run(request.name))

    async def DeleteRun(
        self, request: pb.DeleteRunRequest, context: Context
    ) -> pb.DeleteRunResponse:
        async with handling(context), self._audit(context, "DeleteRun", request.name):
            await asyncio.shield(self._delete(check_run(request.name)))
            return pb.DeleteRunResponse()

    async def GetQueues(
        self, request: pb.GetQueuesRequest, context: Context
    ) -> pb.GetQueuesResponse:
        async with handling(context):
            queued = await self._store.queued((await self._state.run(request.name)).name)
            return pb.GetQueuesResponse(
                to_sample=len(queued["sample"]), to_score=len(queued["score"])
            )

    async def ListRunFiles(
        self, request: pb.ListRunFilesRequest, context: Context
    ) -> AsyncIterator[pb.ListRunFilesResponse]:
        async with handling(context):
            root = Path((await self._state.run(request.name)).directory)
            files = await in_thread(list_files, root)
            async for batch in in_batches(files, lambda file: len(file[0])):
                yield pb.ListRunFilesResponse(sizes=dict(batch))

    async def ReadRunFile(
        self, request: pb.ReadRunFileRequest, context: Context
    ) -> AsyncIterator[pb.ReadRunFileResponse]:
        async with handling(context):
            root = Path((await self._state.run(request.name)).directory)
            require(
                READABLE.fullmatch(request.path), "path is not one that ListRunFiles could give"
            )
            pieces = read_file(root, request.path, request.offset)
            # Records are left out, since `ui` reads them again and again.
            is_noted = request.path.endswith(".safetensors") or request.path.startswith("dataset/")
            target = f"{request.name}/{request.path}"
            async with self._audit(context, "ReadRunFile", target) if is_noted else nullcontext():
                while content := await in_thread(next, pieces, b""):
                    yield pb.ReadRunFileResponse(content=content)

    async def ReadLogs(self, request: pb.ReadLogsRequest, context: Context) -> pb.ReadLogsResponse:
        async with handling(context):
            require(
                re.fullmatch("([0-9]{1,18}-[0-9]{1,18})?", request.after),
                "after is not from a response",
            )
            run = await self._state.run(request.name)
            found = await self._store.logs(run.name, request.after, LINES_AT_ONCE)
            return pb.ReadLogsResponse(
                lines=[line for _, line in found], after=found[-1][0] if found else request.after
            )

    async def WatchRun(
        self, request: pb.WatchRunRequest, context: Context
    ) -> AsyncIterator[pb.WatchRunResponse]:
        async def changed_from(last: pb.Run) -> pb.Run | None:
            run = await self._state.described(request.name)
            return run if run != last else None

        async with handling(context):
            last = pb.Run()
            while not last.state or last.state in ACTIVE:
                look = partial(changed_from, last)
                if run := await self._state.events.wait_for("run", look, MAX_WAIT_SECONDS):
                    last = run
                    yield pb.WatchRunResponse(run=run)

    async def _submit(self, name: str, request: pb.CreateRunRequest, request_id: str) -> None:
        team = self._state.registry.team(request.parent)
        async with self._state.changing(name):
            if await self._store.creation(name) == request_id.encode():
                return
            if (run := await self._store.get(name)) and run.state in ACTIVE:
                raise Refusal(StatusCode.ALREADY_EXISTS, f"{name} has not ended")
            if len(await self._store.active_runs(team.name)) >= team.max_runs:
                raise Refusal(
                    StatusCode.RESOURCE_EXHAUSTED, f"the team has its {team.max_runs} runs"
                )
            if await in_thread(self._storage.bytes_of, team.name) > team.max_bytes:
                raise over_quota(team.max_bytes)
            if run and not await in_thread(self._storage.has, name):
                # Its folder is gone, so the groups in Redis are not those of this new run.
                await self._store.delete(name)
            try:
                await install(self._storage, name, request.config_json, request_id, team.max_bytes)
            finally:
                await in_thread(self._storage.discard_draft, team.name, request_id)
            await self._state.create(name, request_id, str(self._storage.of(name)))

    async def _delete(self, name: str) -> None:
        async with self._state.changing(name):
            if (await self._state.run(name)).state in ACTIVE:
                raise Refusal(StatusCode.FAILED_PRECONDITION, f"{name} has not ended. Cancel it")
            await self._state.delete(name)
