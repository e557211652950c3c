"""Deletes what has been kept long enough, of runs that have ended."""

import asyncio
import logging
import time
from collections.abc import Mapping
from pathlib import Path

from groupmesh.formats import object_store
from groupmesh.runs.checkpoints import LINEAGE, checkpoint_steps, versions
from groupmesh.runs.curves import best_steps
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.mirror import pull_history
from groupmesh.runs.records import read_record
from groupmesh.server.links import refuse_links, unlinked
from groupmesh.server.threads import in_thread
from groupmesh_services.coordinator.state import State

log = logging.getLogger(__name__)


class Retention:
    def __init__(self, state: State, seconds: Mapping[str, float]) -> None:
        self._state, self._seconds = state, seconds

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(
                max(min(3600, *(seconds / 10 for seconds in self._seconds.values())), 1)
            )
            try:
                await self.sweep(time.time())
            except Exception as error:
                log.warning("retention waits for its next turn: %s", error)

    async def sweep(self, now: float) -> None:
        for name in await in_thread(self._state.storage.runs):
            try:
                await self._sweep_run(name, now)
            except Exception as error:  # One team's damaged run must not stop the others'.
                log.warning("retention leaves %s: %s", name, error)

    async def _sweep_run(self, name: str, now: float) -> None:
        state = self._state
        async with state.changing(name):
            if (
                ended := await in_thread(state.storage.ended_at, name)
            ) is None or await state.is_active(name):
                return
            due = {kind for kind, seconds in self._seconds.items() if now - ended > seconds}
            if "runs" in due:
                async with state.audit.noting(None, "DeleteRun", name):
                    await state.delete(name)
                return
            directory = RunDirectory(state.storage.of(name))
            for kind in due:
                if paths := await in_thread(_SPARE[kind], directory):
                    async with state.audit.noting(None, f"Delete{kind.title()}", name):
                        for path in paths:
                            await in_thread(object_store.remove, path)


def _spare_checkpoints(directory: RunDirectory) -> list[Path]:
    """The last and the best stay. So do a Tinker client's states, which have no lineage."""
    refuse_links(directory.checkpoints)
    refuse_links(directory.evaluations)
    pull_history(directory)
    if not (directory.checkpoints / LINEAGE).exists():
        return []
    kept = {
        *checkpoint_steps(directory.checkpoints)[-1:],
        *best_steps(read_record(directory.evaluations)),
    }
    return [folder for step, folder in versions(directory.checkpoints) if step not in kept]


def _spare_media(directory: RunDirectory) -> list[Path]:
    folders = directory.media, directory.episodes, directory.eval_episodes
    return [folder for folder in map(unlinked, folders) if object_store.children(folder)]


_SPARE = {"checkpoints": _spare_checkpoints, "media": _spare_media}
