"""Reads CSV and TSV as spreadsheets save them. Every cell stays text, exactly as written."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from groupmesh.errors import UserError
from groupmesh.text_files import MAX_LINE_CHARACTERS, read_lines

_DELIMITERS = ",\t;|"
_HEADER_SEARCH_LINES = 50


def column_name(written: str) -> str:
    """The form in which column names are compared: "Ground Truth " is `ground_truth`."""
    return "_".join(written.replace("-", " ").casefold().split())


def read_table(
    path: Path, header_names: Sequence[Sequence[str]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = read_lines(path)
    start = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    skipped, delimiter = _find_header(path, start, header_names)
    reader = csv.reader(
        itertools.chain(start[skipped:], lines),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    where = f"{path}, line {skipped + 1}"
    try:
        header = [cell.strip() for cell in next(reader)]
        named = [column_name(name) for name in header if name]
        if len(set(named)) < len(named):
            raise UserError(f"{where}: two columns have the same name")
        while True:
            where = f"{path}, line {skipped + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != header:
                yield where, _record(where, header, cells)
    except csv.Error as error:
        raise UserError(
            f'{where}: {error}. A quoted cell must end with a quote, and one inside it is ""'
        ) from None


def _find_header(
    path: Path, lines: list[str], header_names: Sequence[Sequence[str]]
) -> tuple[int, str]:
    """The first line, and the delimiter, that name the most wanted columns."""
    best: tuple[int, int, str] | None = None
    for (index, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS):
        cells = {column_name(cell.strip().strip('"')) for cell in line.split(delimiter)}
        found = [not cells.isdisjoint(names) for names in header_names]
        if found[0] and (best is None or sum(found) > best[0]):
            best = (sum(found), index, delimiter)
    if best is None:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise UserError(
            f"{path}: no header names a prompt column ({', '.join(header_names[0])}). "
            f"The file starts {first!r:.100}. Add a header, or set data.prompt_key"
        )
    _, index, delimiter = best
    if delimiter not in lines[index] and ".tsv" in path.name.lower():
        delimiter = "\t"  # With one column, the header does not show the delimiter.
    return index, delimiter


def _record(where: str, header: list[str], cells: list[str]) -> dict[str, Any]:
    width = max(index for index, name in enumerate(header) if name) + 1
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise UserError(
            f"{where}: {len(cells)} cell(s) under a header of {width}. "
            "Put quotes around a cell that holds the delimiter, and remove any notes below the rows"
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name and cell.strip()}
