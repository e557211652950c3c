"""A team's code can write in its folder, and must not point a shared service at another's."""

import os
from pathlib import Path

import grpc

from groupmesh.server.statuses import Refusal


def refuse_links(root: Path) -> None:
    """A team's trainer could make a run's weights point at another team's, or at a pipe."""
    if unlinked(root).is_fifo():
        raise Refusal(grpc.StatusCode.PERMISSION_DENIED, f"{root.name} is no plain file")
    for folder, folders, names in os.walk(root):
        for path in (Path(folder, name) for name in (*folders, *names)):
            if path.is_symlink() or path.is_fifo():
                raise Refusal(grpc.StatusCode.PERMISSION_DENIED, f"{path.name} is no plain file")


def unlinked(path: Path) -> Path:
    if path.resolve() != path:
        raise Refusal(grpc.StatusCode.PERMISSION_DENIED, f"{path.name} is behind a symbolic link")
    return path
