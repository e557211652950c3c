"""Finds the files of rows and of code that a shared mesh needs in order to run a config."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from groupmesh.config import Config
from groupmesh.config.sources import FileSet, Generated, HubDataset
from groupmesh.data.findings import Findings
from groupmesh.data.held_out import HeldOutRows
from groupmesh.data.layouts import header_names
from groupmesh.data.rows import rows_in
from groupmesh.data.sources import files_of, open_files
from groupmesh.errors import UserError
from groupmesh.plugins.packages import import_root, imported_files
from groupmesh.runs.copying import held_out_from, purpose_of
from groupmesh.runs.transfer import CODE_PATH, UPLOAD_NAME, UPLOAD_NAMES


def data_files(config: Config, split: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields each file of a split, with its source's name and weight.

    A generator runs here, as the coordinator runs no team's code. Its file lasts until the next.
    """
    sources = getattr(config.data, split)
    held_out = held_out_from(sources, config)
    for entry in sources:
        source = FileSet(path=entry) if isinstance(entry, str) else entry
        named = source.model_dump(include={"name", "weight"}, exclude_none=True)
        if isinstance(source, HubDataset):
            raise UserError(
                f"data.{split}: a mesh takes files. Save the Hugging Face dataset as one"
            )
        if isinstance(source, FileSet):
            yield from ((file, named) for file in files_of(source.path))
            continue
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "generated.jsonl")
            file.write_text(_generated_lines(source, config, split, held_out))
            yield file, named


def _generated_lines(source: Generated, config: Config, split: str, held_out: HeldOutRows) -> str:
    purpose = purpose_of(config, split)
    (file,) = open_files([source], header_names(config.data))
    lines = {where: f"{json.dumps(record)}\n" for where, record in file.records(Findings())}
    kept = rows_in([file], config.data, purpose=purpose, held_out=held_out)
    return "".join(lines[where] for where, _ in kept)


def code_uploads(names: Iterable[str]) -> dict[Path, tuple[list[str], list[Path]]]:
    """Maps each folder to upload to the config's names that are in it, and to its files.

    The files are those that are named or imported, with the Python and YAML files beside each.
    """
    uploads: dict[Path, tuple[list[str], list[Path]]] = {}
    for name in names:
        file = Path(name.rpartition(".py:")[0] + ".py" if ".py:" in name else name)
        if not file.is_absolute():
            continue  # It is built in, or installed.
        if not file.is_file():
            raise UserError(f"{file}: no such file")
        is_python = file.suffix == ".py"
        root = import_root(file) if is_python else file.parent
        needed = imported_files(file) if is_python else {file}
        if refused := next((path for path in needed if not _is_taken(path, root)), None):
            raise UserError(f"{refused}: a mesh takes {UPLOAD_NAMES}")
        named, files = uploads.setdefault(root, ([], []))
        named.append(name)
        for folder in {path.parent for path in needed}:
            files[:] = sorted({*files, *_code_files(folder, root)})
    return uploads


def _is_taken(file: Path, root: Path) -> bool:
    name = file.relative_to(root).as_posix()
    return bool(UPLOAD_NAME.fullmatch(name) or CODE_PATH.fullmatch(name))


def _code_files(folder: Path, root: Path) -> Iterator[Path]:
    """Leaves out such as `.pre-commit-config.yaml`, or an editor's link to nowhere."""
    for kind in ("py", "yaml", "yml"):
        yield from (p for p in folder.glob(f"*.{kind}") if _is_taken(p, root) and p.is_file())
