"""Reads the files of a run that a member may download, from a disk or from an object store."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from groupmesh.formats import object_store
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.mirror import latest_attempt, records_of
from groupmesh.runs.transfer import READABLE, readable_files
from groupmesh.server.links import unlinked

_CHUNK_BYTES = 2**20


def list_files(root: Path) -> list[tuple[str, int]]:
    if not object_store.key_of(root):
        return list(readable_files(unlinked(root)))
    sizes = object_store.sizes(root)
    for path, stored in _records(root).items():
        if (size := sizes.get(stored.relative_to(root).as_posix())) is not None:
            sizes[path.relative_to(root).as_posix()] = size
    return [(name, size) for name, size in sizes.items() if READABLE.fullmatch(name)]


def read_file(root: Path, name: str, offset: int = 0) -> Iterator[bytes]:
    """Yields a file in pieces. A missing one has none."""
    if not object_store.key_of(path := unlinked(root / name)):
        if path.is_file():
            with path.open("rb") as file:
                file.seek(min(offset, path.stat().st_size))
                yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
        return
    path = _records(root)[path] if path in records_of(RunDirectory(root)) else path
    with suppress(FileNotFoundError):
        size = object_store.size_of(path)
        for start in range(offset, size, _CHUNK_BYTES):
            yield object_store.read_range(path, start, min(start + _CHUNK_BYTES, size))


def _records(root: Path) -> dict[Path, Path]:
    attempt = latest_attempt(directory := RunDirectory(root))
    return {path: attempt / path.name for path in records_of(directory)}
