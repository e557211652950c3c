"""Brings weights and media from an object store, and frees the copies that are no longer needed."""

import asyncio
import time
from collections.abc import Iterable
from pathlib import Path

from groupmesh.formats import object_store
from groupmesh.formats.policies import policy_folder, weights_file
from groupmesh.runs.adapters import SETTINGS
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA, PolicyVersion

_IDLE_SECONDS = 3600


class Downloads:
    """A request that waits for the store holds up no other."""

    def __init__(self) -> None:
        self._running: dict[Path, asyncio.Task[None]] = {}
        self._last_wanted: dict[Path, float] = {}

    async def fetch(self, policy: PolicyVersion, loaded: Iterable[str]) -> None:
        """`loaded` are the URIs of the weights that the engine may read again."""
        if not policy.uri.startswith("s3://"):
            return
        folder, now = policy_folder(policy), time.monotonic()
        self._last_wanted |= dict.fromkeys([folder, *map(object_store.path_of, loaded)], now)
        if folder not in self._running:
            work = asyncio.to_thread(self._fetch, policy, dict(self._last_wanted))
            self._running[folder] = task = asyncio.create_task(work)
            task.add_done_callback(lambda _: self._running.pop(folder))
        await asyncio.shield(self._running[folder])

    def _fetch(self, policy: PolicyVersion, last_wanted: dict[Path, float]) -> None:
        folder = policy_folder(policy)
        kept = object_store.children(folder.parent)
        for other, wanted in last_wanted.items():
            is_gone = other.parent == folder.parent and other.name not in kept
            is_recent = time.monotonic() - wanted < _IDLE_SECONDS
            if other != folder and (is_gone or not is_recent):
                self._last_wanted.pop(other, None)
                object_store.evict(other)
        if policy.kind == WEIGHTS_KIND_LORA:
            object_store.pull(weights_file(folder, policy.kind))
            object_store.pull(folder / SETTINGS)
        else:
            object_store.pull_folder(folder)


async def fetch_media(files: Iterable[Path]) -> None:
    for file in files:
        if object_store.key_of(file) and not file.exists():
            await asyncio.to_thread(object_store.pull, file)
