"""Says so plainly if the disk is full, and leaves no half of a folder behind."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from groupmesh.errors import GroupmeshError
from groupmesh.formats import object_store

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def disk_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise GroupmeshError(
            f"the disk of {root} is full. The last checkpoint is intact: make room, and resume"
        ) from error


@contextmanager
def whole_or_absent(folder: Path) -> Iterator[None]:
    """Removes the folder if writing fails, since half of it would only keep the disk full."""
    try:
        yield
    except Exception:
        object_store.remove(folder)
        raise
