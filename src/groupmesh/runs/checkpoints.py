"""Commits, finds and prunes checkpoints. What is in them is the trainer's business."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from groupmesh.formats import object_store
from groupmesh.formats.policies import read_policy
from groupmesh.formats.storage import fsync, read_manifest, sha256, write_manifest
from groupmesh.runs.records import RecordFile, read_record
from groupmesh.v1.types_pb2 import PolicyVersion

log = logging.getLogger(__name__)
# Larger files of an object store are read in parts, and so only the store checks them.
_LARGEST_FETCHED = 2**28
LINEAGE = "lineage.jsonl"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    state: dict[str, Any]
    files: Collection[str] = ()

    def fetch(self, name: str) -> Path:
        """Returns a file's path. In an object store, only a small file is brought here."""
        if _is_fetched(path := self.folder / name):
            object_store.pull(path)
        return path

    @property
    def passed_over(self) -> list[int]:
        return [int(slot) for slot in self.state.get("passed_over", ())]

    @property
    def policy(self) -> PolicyVersion:
        return read_policy(self.folder / "weights")


def versioned(parent: Path, step: int, attempt: str) -> Path:
    """A step alone is ambiguous after a rollback, so folders carry the attempt too."""
    return parent / f"{step}-{attempt}"


def versions(parent: Path) -> list[tuple[int, Path]]:
    """Returns the versioned folders in `parent` with their steps, newest first."""
    found = (re.fullmatch(r"([0-9]+)-[0-9a-f]+", name) for name in object_store.children(parent))
    return sorted(((int(m[1]), parent / m[0]) for m in found if m), reverse=True)


def commit_checkpoint(
    folder: Path, step: int, state: dict[str, Any], stored: Mapping[str, str] | None = None
) -> None:
    """Commits a checkpoint, by putting its manifest into place. `stored` are the digests of the
    files that their writers have made durable already."""
    files = dict(stored or {})
    for path in sorted(folder.rglob("*")):
        if (name := path.relative_to(folder).as_posix()) not in files:
            fsync(path)
            if path.is_file():
                files[name] = sha256(path)
                object_store.push(path)
    write_manifest(folder / "manifest.json", {"step": step, "state": state, "files": files})
    fsync(folder.parent)
    object_store.push(folder / "manifest.json")


def latest_checkpoint(parent: Path) -> Checkpoint | None:
    """Returns the highest checkpoint of the surviving lineage that is committed and undamaged."""
    return _first_undamaged(_surviving(parent))


def checkpoint_at(parent: Path, step: int) -> Checkpoint | None:
    return _first_undamaged((s, folder) for s, folder in _surviving(parent) if s == step)


def checkpoint_in(folder: Path) -> Checkpoint | None:
    return _first_undamaged([(int(folder.name.partition("-")[0]), folder)])


def checkpoint_steps(parent: Path) -> list[int]:
    """Returns the steps of the surviving lineage's checkpoints, without looking for damage."""
    return sorted({step for step, _ in _surviving(parent)})


def _surviving(parent: Path) -> list[tuple[int, Path]]:
    """Returns the committed checkpoints that no rollback has cut off, newest first."""
    branches = list(read_record(parent / LINEAGE))
    return [
        (step, folder)
        for step, folder in versions(parent)
        if _is_committed(folder) and not _is_cut_off(folder, step, branches)
    ]


def _first_undamaged(candidates: Iterable[tuple[int, Path]]) -> Checkpoint | None:
    for step, folder in candidates:
        try:
            object_store.pull(folder / "manifest.json")
            manifest = read_manifest(folder / "manifest.json")
            for name, digest in manifest["files"].items():
                if name.startswith("/") or ".." in name:
                    raise ValueError(f"{name!r:.100} is outside it")
                if not _is_fetched(folder / name):
                    continue
                object_store.pull(folder / name)
                if sha256(folder / name) != digest:
                    raise ValueError(f"{name} does not match its digest")
            return Checkpoint(folder, step, manifest["state"], list(manifest["files"]))
        except (OSError, ValueError, KeyError) as error:
            log.warning("skipping the damaged checkpoint %s: %s", folder, error)
    return None


def branch_from_latest(parent: Path, attempt: str) -> Checkpoint | None:
    """Notes where an attempt starts. A later checkpoint of an earlier one then counts for nothing,
    as it must: a fenced trainer can still commit one, after the records have been rolled back."""
    chosen = latest_checkpoint(parent)
    parent.mkdir(parents=True, exist_ok=True)
    lineage = RecordFile(parent / LINEAGE, last_step=2**62)
    lineage.append({"attempt": attempt, "step": chosen.step if chosen else 0})
    lineage.make_durable()
    return chosen


def _is_cut_off(folder: Path, step: int, branches: list[dict[str, Any]]) -> bool:
    attempts, own = [branch["attempt"] for branch in branches], folder.name.partition("-")[2]
    later = branches[attempts.index(own) + 1 :] if own in attempts else []
    return any(branch["step"] < step for branch in later)


def prune_checkpoints(newest: Path, step: int, keep: int, best: Collection[int] = ()) -> None:
    """Keeps `newest`, the committed ones just before it, and those of the `best` steps."""
    others = [(s, folder) for s, folder in versions(newest.parent) if folder != newest]
    branches = list(read_record(newest.parent / LINEAGE))
    if _is_cut_off(newest, step, branches):
        return
    whole = [(s, f) for s, f in others if s < step and _is_committed(f)]
    surviving = [(s, f) for s, f in whole if not _is_cut_off(f, s, branches)]
    kept = [f for n, (s, f) in enumerate(surviving) if n < keep - 1 or s in best]
    for other_step, folder in others:
        if other_step <= step and folder not in kept:
            object_store.remove(folder)


def _is_committed(folder: Path) -> bool:
    return object_store.exists(folder / "manifest.json")


def _is_fetched(path: Path) -> bool:
    return not object_store.key_of(path) or object_store.size_of(path) <= _LARGEST_FETCHED
