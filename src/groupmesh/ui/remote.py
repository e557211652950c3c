"""Gives the page the runs of a mesh, which decides what the token may see."""

import json
import re
import shutil
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

from groupmesh.client import Client
from groupmesh.errors import UserError
from groupmesh.media.store import MediaStore
from groupmesh.protocol.narration import word
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.status import Status
from groupmesh.server.names import ID
from groupmesh.ui.live import live_view
from groupmesh.ui.sources import Listed
from groupmesh.v1.runs_pb2 import RunState

# A copy of a record is taken to be right if this much of its end is.
_OVERLAP_BYTES = 4096
_FILES_KEPT = 8


class RemoteMesh:
    """Copies what is asked for into a private folder, where it is read as any other run."""

    def __init__(self, address: str, team: str | None, gateway: str | None) -> None:
        self._address, self._gateway = address, gateway
        self._client, self._copies = Client(address, team=team), tempfile.TemporaryDirectory()
        self._parent = self._client.parent
        self._fetched: deque[Path] = deque()

    def runs(self) -> dict[str, Listed]:
        return {
            run.name.rpartition("/")[2]: Listed(
                Status(word(RunState, run.state), run.error or run.waiting),
                run.directory,
                json.loads(run.config_json or "{}").get("start_from"),
            )
            for run in self._client.runs()
        }

    def directory(self, name: str) -> RunDirectory:
        copy = self._copy(name)
        for path in (copy.description, copy.changes, copy.metrics, copy.evaluations):
            self.file(name, path)
        return copy

    def file(self, name: str, path: Path) -> Path:
        copy = self._copy(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        relative = str(path.relative_to(copy.root))
        is_record = path in (copy.metrics, copy.evaluations, copy.ledger)
        if not (is_record and self._append(name, relative, path)):
            path.write_bytes(self._client._read(name, relative))
        if path.parent != copy.root and path not in self._fetched:
            self._fetched.append(path)
            if len(self._fetched) > _FILES_KEPT:
                self._fetched.popleft().unlink(missing_ok=True)
        return path

    def kept_steps(self, name: str) -> list[int]:
        paths = map(Path, self._client._files(self._copy(name).root.name))
        return sorted(int(path.stem) for path in paths if path.parent.name == "episodes")

    def media(self, name: str, digest: str) -> MediaStore:
        """Downloads one file into a store that holds only the last that was asked for."""
        store = MediaStore(Path(self._copies.name, ".media"))
        shutil.rmtree(store.folder, ignore_errors=True)
        store.folder.mkdir()
        store.path(digest).write_bytes(self._client._read(name, f"media/{digest}"))
        return store

    def live(self, name: str) -> dict[str, Any]:
        return live_view(self._address, self._gateway, None, f"{self._parent}/runs/{name}")

    def _copy(self, name: str) -> RunDirectory:
        if not re.fullmatch(ID, name):
            raise UserError(f"there is no run {name!r}")
        return RunDirectory(Path(self._copies.name, name))

    def _append(self, name: str, relative: str, path: Path) -> bool:
        """Fetches what a record has gained, unless the copy is not of its beginning."""
        with path.open("ab+") as file:
            start = file.seek(max(file.tell() - _OVERLAP_BYTES, 0))
            end, new = file.read(), self._client._read(name, relative, start)
            if is_continued := new.startswith(end):
                file.write(new[len(end) :])
        return is_continued
