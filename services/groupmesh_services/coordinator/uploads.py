"""Receives a team's files, within its quota."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from grpc import StatusCode

from groupmesh.formats.object_store import push
from groupmesh.formats.storage import commit
from groupmesh.server.statuses import Refusal, require
from groupmesh.server.threads import in_thread
from groupmesh.v1.runs_pb2 import UploadFileRequest
from groupmesh_services.coordinator.state import State
from groupmesh_services.coordinator.storage import over_quota

IDLE_SECONDS = 60


class Room:
    """An upload reserves its size as it begins, so that two cannot share the last room."""

    def __init__(self, state: State) -> None:
        self._state, self._reserved = state, Counter[str]()

    @asynccontextmanager
    async def reserved(self, team: str, size: int) -> AsyncIterator[None]:
        require(size >= 0, "size is negative")
        limit = self._state.registry.team(team).max_bytes
        self._reserved[team] += size
        try:
            promised = self._reserved[team]
            if await in_thread(self._state.storage.bytes_of, team) + promised > limit:
                raise over_quota(limit)
            yield
        finally:
            self._reserved[team] -= size


async def receive(
    first: UploadFileRequest, rest: AsyncIterator[UploadFileRequest], path: Path
) -> None:
    """Makes the file appear whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        with (draft := Path(folder, "draft")).open("wb") as file:
            request: UploadFileRequest | None = first
            while request is not None:
                require(
                    file.tell() + len(content := request.content) <= first.size,
                    "more came than `size`",
                )
                await in_thread(file.write, content)
                try:
                    request = await asyncio.wait_for(anext(rest, None), IDLE_SECONDS)
                except TimeoutError:
                    raise Refusal(
                        StatusCode.DEADLINE_EXCEEDED, f"nothing came for {IDLE_SECONDS} s"
                    ) from None
            require(file.tell() == first.size, "what came is not `size` bytes")
        await in_thread(commit, draft, path)
        await in_thread(push, path)
