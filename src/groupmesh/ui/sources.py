"""Where the page's runs come from. This one reads folders, and `remote` reads a mesh."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from groupmesh.errors import UserError
from groupmesh.media.store import MediaStore
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.episodes import kept_steps
from groupmesh.runs.status import Status, status_of
from groupmesh.ui.live import live_view


@dataclass(frozen=True)
class Listed:
    status: Status
    #: What another run's `start_from` calls it.
    place: str
    start_from: str | None = None


class Source(Protocol):
    def runs(self) -> dict[str, Listed]:
        """Returns the runs by their names."""

    def directory(self, name: str) -> RunDirectory:
        """Returns a directory with the run's description, metrics, evaluations and changes."""

    def file(self, name: str, path: Path) -> Path:
        """Makes another path in that directory readable, if the run has it, and returns it."""

    def kept_steps(self, name: str) -> list[int]:
        """Returns the steps whose episodes are kept."""

    def media(self, name: str, digest: str) -> MediaStore:
        """Returns a store that holds the file with this digest, if the run has it."""

    def live(self, name: str) -> dict[str, Any]:
        """Returns the current `queues` and `engines`, leaving out what cannot be had."""


class Folders:
    def __init__(self, folders: Sequence[Path]) -> None:
        if missing := [folder for folder in folders if not folder.is_dir()]:
            raise UserError(f"{missing[0]}: no such folder")
        self._folders = [folder.resolve() for folder in folders]
        self._found: dict[str, RunDirectory] = {}

    def runs(self) -> dict[str, Listed]:
        self._look()
        return {name: _listed(directory) for name, directory in self._found.items()}

    def directory(self, name: str) -> RunDirectory:
        if name not in self._found:
            self._look()
        if name not in self._found:
            raise UserError(f"there is no run {name!r}")
        return self._found[name]

    def file(self, name: str, path: Path) -> Path:
        return path

    def kept_steps(self, name: str) -> list[int]:
        return kept_steps(self.directory(name).episodes)

    def media(self, name: str, digest: str) -> MediaStore:
        return MediaStore(self.directory(name).media)

    def live(self, name: str) -> dict[str, Any]:
        try:
            note = json.loads(self.directory(name).mesh.read_bytes())
        except OSError:
            return {}
        return live_view(
            note["coordinator"], note["gateway"], note["token"], "teams/local/runs/main"
        )

    def _look(self) -> None:
        found: dict[str, RunDirectory] = {}
        for folder in self._folders:
            for root in _runs_under(folder, depth=2):
                name = str(root.relative_to(folder.parent if root == folder else folder))
                found[str(root) if name in found else name] = RunDirectory(root)
        self._found = found


def _runs_under(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.exists(folder / "run.json"):
        yield folder
    elif depth:
        for inner in sorted(folder.glob("*/")):
            yield from _runs_under(inner, depth - 1)


def _listed(directory: RunDirectory) -> Listed:
    try:
        start_from = directory.read().config.start_from
        return Listed(status_of(directory), str(directory.root), start_from)
    except UserError as error:
        return Listed(Status("damaged", str(error)), str(directory.root))
