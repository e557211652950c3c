"""Reads Parquet files and Hugging Face datasets, which both hold their rows as Arrow."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from groupmesh.config.sources import HubDataset
from groupmesh.data.cells import Record, column_name
from groupmesh.data.media import MEDIA_KEYS
from groupmesh.errors import UserError, describe
from groupmesh.formats.text_files import MAX_LINE_CHARACTERS, WrittenFloat
from groupmesh.media.sources import MAX_BYTES

_BATCH_BYTES = 2**25


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        file, number = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20), 0
        narrow = _narrow_floats(file.schema_arrow)
        for index in range(file.num_row_groups):
            size = _batch_rows(file, index, f"{path}, row {number + 1}")
            for batch in file.iter_batches(size, row_groups=[index], use_threads=False):
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield f"{path}, row {number}", _cleaned(row, narrow)
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
        raise UserError(f"{path}: not a readable Parquet file: {error}") from None


def _batch_rows(file: Any, index: int, where: str) -> int:
    """Says how many of a row group's rows to decode at once, or refuses them before any is.

    A value that repeats is stored once, so every row may be as large as the whole group.
    """
    group = file.metadata.row_group(index)
    rows, text, stored, whole = max(group.num_rows, 1), 0, 0, 1
    for column in range(group.num_columns):
        chunk = group.column(column)
        size = max(chunk.total_uncompressed_size, chunk.num_values)
        is_text = file.schema.column(column).logical_type.type != "NONE"
        if is_text and column_name(chunk.path_in_schema.partition(".")[0]) not in MEDIA_KEYS:
            text += size
        stored, whole = stored + chunk.total_compressed_size, whole + size
    if text / rows > MAX_LINE_CHARACTERS or whole / rows > 2 * MAX_BYTES:
        raise UserError(f"{where}: this and the next rows are larger than the limit of 16 MiB each")
    # One row at a time is several times slower, so it is only for groups that swell or are wide.
    fewest = 1 if whole > 20 * stored or whole / rows > 2**20 else 16
    return min(max(_BATCH_BYTES // whole, fewest), 256)


def read_hub(source: HubDataset) -> Iterator[Record]:
    try:
        import datasets
    except ImportError:
        raise UserError("Hugging Face datasets need `pip install datasets`") from None
    try:
        if Path(source.dataset, "dataset_dict.json").exists():
            rows = datasets.load_from_disk(source.dataset)[source.split]
        elif Path(source.dataset, "state.json").exists():
            rows = datasets.load_from_disk(source.dataset)
        else:
            rows = datasets.load_dataset(source.dataset, source.subset, split=source.split)
    except Exception as error:
        raise UserError(f"dataset {source.dataset} cannot be loaded: {describe(error)}") from None
    narrow = _narrow_floats(rows.features.arrow_schema)
    for number, row in enumerate(rows, 1):
        yield f"{source.dataset}, row {number}", _cleaned(row, narrow)


def _narrow_floats(fields: Iterable[Any]) -> dict[str, Any]:
    """Maps each name to the bits of its float32 or float16 values, or to such a map of its own."""
    from pyarrow import types

    found = {}
    for field in fields:
        kind = field.type
        while hasattr(kind, "value_type"):  # A list or a dictionary.
            kind = kind.value_type
        if types.is_float32(kind) or types.is_float16(kind):
            found[field.name] = kind.bit_width
        elif types.is_struct(kind) and (inner := _narrow_floats(kind)):
            found[field.name] = inner
    return found


def _cleaned(value: Any, narrow: Any) -> Any:
    """Drops the nulls with which Arrow fills the keys that only other rows have."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        inner = narrow if isinstance(narrow, dict) else {}
        return {k: _cleaned(item, inner.get(k)) for k, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_cleaned(item, narrow) for item in value]
    if narrow and isinstance(value, float) and not value.is_integer():
        import numpy

        # It keeps its value, and is spelt with the fewest digits that its own width needs.
        value = WrittenFloat(repr(value))
        value.text = repr(float(str(numpy.dtype(f"float{narrow}").type(value))))
    return value
