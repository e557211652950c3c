"""Keeps bulky groups in the run's storage, with only the name of their file in Redis."""

import re
import secrets
from pathlib import Path

from groupmesh.config import Config
from groupmesh.formats import object_store
from groupmesh.formats.storage import commit
from groupmesh.server.links import unlinked
from groupmesh.server.threads import in_thread
from groupmesh.v1.types_pb2 import Group

#: The most that one run's groups take of Redis's memory.
REDIS_BYTES = 2**28
_LARGEST_IN_REDIS, _ALWAYS_IN_REDIS = 2**20, 256
_NAME = re.compile(r"([0-9]+)-[0-9a-f]+")


class Spill:
    def __init__(self, root: Path, config: Config) -> None:
        rollout, trainer = config.rollout, config.trainer
        stale = rollout.max_staleness if rollout.take == "in_order" else rollout.straggler_staleness
        steps = min(trainer.checkpoint_every + stale + 2, trainer.steps)
        share = REDIS_BYTES // (steps * rollout.prompts_per_step)
        self._limit = max(min(share, _LARGEST_IN_REDIS), _ALWAYS_IN_REDIS)
        self._folder, self._freed = root / "groups", 0

    async def packed(self, slot: int, group: Group) -> bytes:
        """Returns what Redis is to hold. A file is durable before it is named there."""
        group.ClearField("file")
        if len(content := group.SerializeToString()) <= self._limit:
            return content
        await in_thread(self._write, name := f"{slot}-{secrets.token_hex(8)}", content)
        return Group(slot=slot, file=name).SerializeToString()

    async def unpacked(self, stored: Group) -> Group:
        """Raises FileNotFoundError if the file has been lost."""
        return await in_thread(self._read, stored.file) if stored.file else stored

    async def free(self, below: int) -> None:
        """Removes the files of the slots that a checkpoint covers."""
        if below > self._freed:
            await in_thread(self._remove, below)
            self._freed = below

    def _write(self, name: str, content: bytes) -> None:
        unlinked(self._folder).mkdir(exist_ok=True)
        with (draft := self._folder / f".{name}").open("xb") as file:
            file.write(content)
        commit(draft, path := self._folder / name)
        try:
            object_store.push(path)
        finally:
            object_store.evict(path)

    def _read(self, name: str) -> Group:
        if object_store.key_of(path := self._folder / name):
            return Group.FromString(object_store.read_range(path, 0, object_store.size_of(path)))
        if not unlinked(path).is_file():
            raise FileNotFoundError(path)
        return Group.FromString(path.read_bytes())

    def _remove(self, below: int) -> None:
        for name in object_store.children(unlinked(self._folder)):
            if (match := _NAME.fullmatch(name.removeprefix("."))) and int(match[1]) < below:
                object_store.remove(self._folder / name)
