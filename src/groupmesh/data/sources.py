"""Finds the files that a source names, and the reader for each."""

import glob
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from groupmesh.config.sources import AnySource, FileSet, Generated, HubDataset
from groupmesh.data.arrow import read_hub, read_parquet
from groupmesh.data.cells import Record
from groupmesh.data.findings import Findings
from groupmesh.data.generators import generate
from groupmesh.data.json_files import read_json
from groupmesh.data.tables import HeaderNames, read_table
from groupmesh.data.workbooks import read_workbook
from groupmesh.errors import UserError

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    **{".parquet": "Parquet", ".csv": "CSV", ".tsv": "CSV", ".xlsx": "Excel"},
}
_KNOWN_FORMATS = ".jsonl, .json, .parquet, .csv, .tsv or .xlsx"
# Libraries and editors leave these beside the shards.
_NOT_A_SHARD = re.compile(r"[._~].*|(dataset_infos?|dataset-metadata|metadata|manifest)\.json")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")


@dataclass(frozen=True)
class DataFile:
    """A file, a Hugging Face dataset or a generator, which can be read more than once."""

    name: str
    #: Where the images and videos that it names are.
    folder: Path | None
    #: All its values are text, and an empty one is left out.
    is_table: bool
    _read: Callable[[Findings], Iterator[Record]]
    #: The name that the config gives to its set of rows.
    set_name: str | None = None
    weight: float | None = None
    is_generated: bool = False

    def records(self, findings: Findings) -> Iterator[Record]:
        records = self._read(findings)
        if (first := next(records, None)) is None:
            raise UserError(f"{self.name}: has no rows")
        return itertools.chain([first], records)


def read_records(files: Sequence[str], header_names: HeaderNames) -> Iterator[Record]:
    return (
        record for file in open_files(files, header_names) for record in file.records(Findings())
    )


def open_files(sources: Sequence[AnySource], header_names: HeaderNames) -> Iterator[DataFile]:
    for entry in sources:
        name, weight = (None, None) if isinstance(entry, str) else (entry.name, entry.weight)
        source = entry.path if isinstance(entry, FileSet) else entry
        if isinstance(source, str) and _is_saved_dataset(Path(source)):
            if Path(source, "dataset_dict.json").exists():
                raise UserError(f"{source}: holds several splits. Name the folder of one of them")
            source = HubDataset(dataset=str(Path(source).absolute()))
        if isinstance(source, str):
            files = [_open(path, header_names) for path in files_of(source)]
        else:
            files = [_open_hub(source) if isinstance(source, HubDataset) else _generated(source)]
        yield from (replace(file, set_name=name, weight=weight) for file in files)


def files_of(source: str) -> list[Path]:
    """Returns the files that a path, a folder or a glob names, in the order of their names."""
    matches = [source] if Path(source).exists() else sorted(glob.glob(source, recursive=True))
    if not matches:
        raise UserError(f"{source}: no such file")
    found = (_shards(path) if path.is_dir() else [path] for path in map(Path, matches))
    return list(dict.fromkeys(itertools.chain.from_iterable(found)))


def _open_hub(source: HubDataset) -> DataFile:
    folder = Path(source.dataset) if Path(source.dataset).is_dir() else None
    return DataFile(source.dataset, folder, False, lambda _: read_hub(source))


def _generated(source: Generated) -> DataFile:
    records = generate(source)
    return DataFile(source.generator, None, False, lambda _: iter(records), is_generated=True)


def _open(path: Path, header_names: HeaderNames) -> DataFile:
    file = partial(DataFile, str(path), path.parent)
    match _format(path):
        case "JSON":
            return file(False, lambda _: read_json(path))
        case "Parquet":
            return file(False, lambda _: read_parquet(path))
        case "CSV":
            return file(True, partial(read_table, path, header_names))
        case "Excel":
            return file(True, partial(read_workbook, path, header_names))
    raise UserError(f"{path}: unknown format. Use {_KNOWN_FORMATS}")


def _format(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or (
        (path / "state.json").exists() and any(path.glob("*.arrow"))
    )


def _shards(folder: Path) -> list[Path]:
    """A folder must hold one split in one format, or held-out rows and copies would be trained."""
    if _is_saved_dataset(folder):
        raise UserError(f"{folder}: is in the format of `datasets`. Save it with `to_parquet`")
    names = sorted(
        name
        for name in glob.glob("**", root_dir=folder, recursive=True)
        if _format(path := folder / name)
        and not any(map(_NOT_A_SHARD.fullmatch, Path(name).parts))
        and not path.is_dir()
    )
    if not names:
        raise UserError(f"{folder}: the folder has no file that ends in {_KNOWN_FORMATS}")
    by_format = {_format(Path(name)): name for name in reversed(names)}
    by_split = {frozenset(_SPLIT.findall(name.lower())): name for name in reversed(names)}
    for kinds, examples in (("splits", by_split.values()), ("formats", by_format.values())):
        if len(examples) > 1:
            first, second, *_ = sorted(examples)
            raise UserError(
                f"{folder}: holds several {kinds}, such as {first} and {second}. "
                "Name the files that you mean with a glob"
            )
    return [folder / name for name in names]
