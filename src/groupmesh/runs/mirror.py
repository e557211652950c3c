"""A run in an object store: what each machine fetches of it, and how its records get there.

An object cannot be appended to, and a fenced trainer's upload may land late. So each attempt stores
its whole records in a folder of its own, and the folder with the highest number counts.
"""

import json
import re
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from groupmesh.formats import object_store
from groupmesh.runs.checkpoints import LINEAGE, Checkpoint, branch_from_latest
from groupmesh.runs.directory import RunDirectory

ATTEMPTS = "attempts"


def records_of(directory: RunDirectory) -> list[Path]:
    """The lineage comes last: an attempt counts once that is stored."""
    lines = [directory.metrics, directory.ledger, directory.evaluations, directory.changes]
    return [*lines, directory.checkpoints / LINEAGE]


def latest_attempt(directory: RunDirectory) -> Path:
    """Returns the folder of the records that count. It is empty if there are none."""
    parent = directory.root / ATTEMPTS
    folders = (parent / name for name in sorted(object_store.children(parent), reverse=True))
    return next((f for f in folders if object_store.exists(f / LINEAGE)), parent / "none")


def pull_history(directory: RunDirectory) -> None:
    """Fetches what it takes to find one of a run's steps."""
    if object_store.key_of(directory.root) and object_store.pull(directory.description):
        attempt = latest_attempt(directory)
        for path in (directory.evaluations, directory.checkpoints / LINEAGE):
            object_store.pull(path, attempt / path.name)


def take_over(directory: RunDirectory, attempt: str) -> Checkpoint | None:
    """Chooses the checkpoint from which an attempt goes on, and fetches the records up to it."""
    *records, lineage = records_of(directory)
    before = latest_attempt(directory)
    object_store.pull(lineage, before / LINEAGE, force=True)
    chosen = branch_from_latest(directory.checkpoints, attempt)
    # Only now: a trainer that has not yet noticed us stores its records before its checkpoint.
    for path in records:
        object_store.pull(path, before / path.name, force=True)
    return chosen


def pull_inputs(directory: RunDirectory) -> None:
    """Fetches what a trainer needs to begin: the description, rows, code and first weights."""
    if object_store.key_of(directory.root) and object_store.pull(directory.description):
        object_store.pull_folder(directory.dataset)
        object_store.pull_folder(directory.start)
        pull_uploads(directory.read().config.model_dump_json())


def pull_uploads(config_json: str, also: Collection[str] = ()) -> None:
    """Fetches the uploaded folders of a config's code, and those that its keys in `also` name."""
    config = json.loads(config_json)
    wanted = [v for key, v in config.items() if key in also or key not in ("data", "start_from")]
    found = (re.match(r"/.+/teams/[^/]+/files/[^/]+", text) for text in _texts(wanted))
    team = Path(config.get("output_dir", "")).parent.parent
    for folder in {Path(match[0]) for match in found if match}:
        if folder.parent == team / "files":
            object_store.pull_folder(folder)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


class RecordUploads:
    """Stores one attempt's records. On a disk it does nothing."""

    def __init__(self, directory: RunDirectory, number: int, attempt: str) -> None:
        self._directory = directory
        self._folder = directory.root / ATTEMPTS / f"{number:020}-{attempt}"
        self._is_needed = bool(object_store.key_of(directory.root))
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None
        self._sizes: dict[Path, int] = {}

    def soon(self) -> None:
        """Begins an upload in the background, unless one is on its way."""
        if self._is_needed and (not self._running or self._running.done()):
            self._wait()
            self._running = self._thread.submit(self._upload)

    def now(self) -> None:
        if self._is_needed:
            self._wait()
            self._upload()

    def drop_earlier(self) -> None:
        """Removes earlier attempts' records, but for the last, which somebody may be reading."""
        parent = self._folder.parent
        for name in sorted(n for n in object_store.children(parent) if n < self._folder.name)[:-1]:
            object_store.remove(parent / name)

    def _wait(self) -> None:
        if self._running:
            self._running.result()

    def _upload(self) -> None:
        for path in filter(Path.exists, records_of(self._directory)):
            if (size := path.stat().st_size) != self._sizes.get(path):
                object_store.push(path, to=self._folder / path.name)
                self._sizes[path] = size
