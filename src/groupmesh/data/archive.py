"""Gathers the image and video files that a dataset names, to send them to a mesh with it."""

import zipfile
from pathlib import Path
from typing import Any

from groupmesh.config.schema import Columns
from groupmesh.data.rows import not_stored, read_rows
from groupmesh.media.intake import source_of
from groupmesh.media.marks import Mark
from groupmesh.media.sources import ARCHIVE, Folder, archived_as, path_in


def archive_media(dataset: Path, columns: Columns, scratch: Path) -> Path | None:
    """None if its rows name no file."""
    folder = Folder(dataset.parent)
    archived: set[str] = set()

    def add(kind: str, given: Any) -> Mark:
        source = source_of(kind, given)
        for item in source if isinstance(source, list) else [source]:
            item = source_of("image", item)
            path = path_in(item.strip()) if isinstance(item, str) else None
            if path is not None and (name := archived_as(path)) not in archived:
                try:
                    archive.writestr(zipfile.ZipInfo(name), folder.read(path))
                except ValueError as error:
                    raise ValueError(f"{kind} {path[:100]!r}: {error}") from None
                archived.add(name)
        return not_stored(kind, given)

    with zipfile.ZipFile(scratch / ARCHIVE, "w") as archive:
        for _ in read_rows([str(dataset)], columns, lambda _: add):
            pass
    return scratch / ARCHIVE if archived else None
