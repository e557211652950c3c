"""Files that are whole or absent after a crash, and that carry a format version."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from groupmesh.errors import UserError

FORMAT = 2


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(draft: Path, path: Path) -> None:
    fsync(draft)
    draft.replace(path)
    fsync(path.parent)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(path: Path, content: dict[str, Any]) -> None:
    draft = path.with_suffix(".draft")
    draft.unlink(missing_ok=True)  # It could be a link.
    draft.write_text(json.dumps({"format": FORMAT, **content}, indent=1) + "\n")
    commit(draft, path)


def read_manifest(path: Path) -> dict[str, Any]:
    """Returns a manifest. Raises OSError if it is missing and ValueError if it is damaged."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError(f"{path.name} has no format version")
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']}. Upgrade groupmesh to open it")
    return content
