"""Who did what. Each replica appends to a file of its own for each hour, in the storage."""

import asyncio
import json
import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from groupmesh.formats import object_store
from groupmesh.protocol.narration import word
from groupmesh.runs.records import read_record
from groupmesh.server.access import caller, peer_host
from groupmesh.server.statuses import Context
from groupmesh.server.threads import in_thread
from groupmesh.v1.teams_pb2 import Role

log = logging.getLogger(__name__)


def _hour_of(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H", time.gmtime(seconds))


class Audit:
    def __init__(self, storage: Path | None) -> None:
        self._folder = storage / "audit" if storage else None
        self._replica, self._writing = secrets.token_hex(4), threading.Lock()
        self._unstored: set[Path] = set()

    @asynccontextmanager
    async def noting(
        self, context: Context | None, action: str, target: str
    ) -> AsyncIterator[dict[str, Any]]:
        """Notes what is done inside, and how it ends. With no context, the coordinator does it."""
        who = caller()
        entry: dict[str, Any] = {
            "time": int(time.time()),
            "token": who.token.id,
            "role": word(Role, who.role) if context else "coordinator",
            "peer": peer_host(context) if context else "",
            "action": action,
            "target": target[:300],
            "outcome": "done",
        }
        try:
            yield entry
        except BaseException as error:
            entry["outcome"] = str(error)[:300] or "the caller left"
            raise
        finally:
            await asyncio.shield(in_thread(self._append, entry))

    def read(self, since: int) -> Iterator[list[str]]:
        """Yields each hour's entries."""
        names = sorted(object_store.children(self._folder)) if self._folder else []
        for hour in sorted({name[:13] for name in names if name[:13] >= _hour_of(since)}):
            assert self._folder
            entries = []
            for path in (self._folder / name for name in names if name.startswith(hour)):
                if self._replica not in path.name:
                    object_store.pull(path)
                entries += [entry for entry in read_record(path, "time") if entry["time"] >= since]
            yield [json.dumps(entry) for entry in sorted(entries, key=lambda entry: entry["time"])]

    def _append(self, entry: dict[str, Any]) -> None:
        """What an object store does not take now goes with the next entry."""
        if not self._folder:
            return
        path = self._folder / f"{_hour_of(entry['time'])}-{self._replica}.jsonl"
        try:
            with self._writing:
                self._folder.mkdir(parents=True, exist_ok=True)
                with path.open("a") as file:
                    print(json.dumps(entry), file=file)
                self._unstored.add(path)
                for path in list(self._unstored):
                    object_store.push(path)
                    self._unstored.remove(path)
        except (OSError, object_store.StoreUnavailable) as error:
            log.warning("the audit log cannot be stored: %s. The entry is %s", error, entry)
