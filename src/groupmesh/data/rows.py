"""Reads a dataset's rows in the one form that training takes."""

import itertools
import json
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from groupmesh.config.data import Columns
from groupmesh.config.sources import AnySource
from groupmesh.data.cells import text_of
from groupmesh.data.findings import Findings
from groupmesh.data.layouts import PROMPT_KEYS, Purpose, Row, RowBuilder, header_names, spellings_of
from groupmesh.data.media import AddMedia
from groupmesh.data.sources import DataFile, open_files
from groupmesh.errors import UserError
from groupmesh.media.marks import Mark
from groupmesh.protocol.messages import to_messages
from groupmesh.v1.types_pb2 import Prompt

__all__ = ["PROMPT_KEYS", "NoRowsLeft", "Row", "read_responses", "read_rows", "to_prompt"]
_LEFT_OUT = (
    "left out, because an answer such as %s only stands in for one. "
    "data.placeholders lists these words, and [] keeps every row"
)


class NoRowsLeft(UserError):
    """Every row had a placeholder for its answer."""


def read_rows(
    sources: Sequence[AnySource],
    columns: Columns,
    media: Callable[[Path | None], AddMedia] = lambda folder: not_stored,
    findings: Findings | None = None,
    purpose: Purpose = "prompts",
    held_out: Container[Row] = (),
) -> Iterator[tuple[str, Row]]:
    """Yields each row with its place in its file, and leaves out those that have a placeholder.

    `media` gives what stores the images and videos of a file's folder. A generated row that is
    among those `held_out` is left out.
    """
    files = open_files(sources, header_names(columns))
    return rows_in(files, columns, media, findings, purpose, held_out)


def rows_in(
    files: Iterable[DataFile],
    columns: Columns,
    media: Callable[[Path | None], AddMedia] = lambda folder: not_stored,
    findings: Findings | None = None,
    purpose: Purpose = "prompts",
    held_out: Container[Row] = (),
) -> Iterator[tuple[str, Row]]:
    """Does `read_rows` for sources that are open already."""
    findings, positions, kept = findings or Findings(), itertools.count(), False
    # Files that follow each other with one name and weight are one source, as a glob's are.
    number, source = -1, None
    for file in files:
        if source != (source := (file.set_name, file.weight)):
            number += 1
        builder = _builder(file, columns, media(file.folder), findings, purpose)
        file_kept = False
        for where, record in file.records(findings):
            try:
                row = builder.build(where, record, next(positions))
            except (ValueError, RecursionError) as error:
                raise UserError(f"{where}: {error}") from None
            if name := file.set_name:
                row["data_source"], row["set"] = row.get("data_source") or name, name
            if file.weight:
                row["share"] = number, file.weight
            if not file.is_generated and builder.has_placeholder(where, row):
                findings.warn(where, _LEFT_OUT, row["ground_truth"] or row["target"][-1]["content"])
            elif file.is_generated and row in held_out:
                findings.note(where, "left out, because data.eval has the same problem")
            else:
                kept = file_kept = True
                yield where, row
        if file.is_generated and not file_kept:
            raise UserError(
                f"the generator {file.set_name}: data.eval has every row that it makes. Give them "
                "different seeds with `start`, or let it make more kinds of row"
            )
    if not kept:
        raise NoRowsLeft(f"no row is left. {findings.text_of(_LEFT_OUT)}")


def not_stored(kind: str, source: Any) -> Mark:
    """Stands in for storing media, for a reader that wants only the text."""
    return Mark(kind, "0" * 64)


def read_responses(file: str) -> Iterator[tuple[Row, str]]:
    """Yields rows that come with a `response` to score. They need no prompt."""
    columns, findings, positions = Columns(), Findings(), itertools.count()
    for found in open_files([file], [["response"], header_names(columns)[1]]):
        builder = _builder(found, columns, not_stored, findings)
        for where, record in found.records(findings):
            spellings = spellings_of(tuple(record))
            if "response" not in spellings and not found.is_table:  # Its empty cells are left out.
                has = ", ".join(map(repr, record))
                raise UserError(f"{where}: no `response`; the row has {has}")
            try:
                response = text_of(record.pop(spellings.get("response", ""), ""), "the response")
                prompted = not spellings.keys().isdisjoint(PROMPT_KEYS)
                record |= {} if prompted else {"prompt": "?"}
                row = builder.build(where, record, next(positions))
            except (ValueError, RecursionError) as error:
                raise UserError(f"{where}: {error}") from None
            if not prompted:
                question = row["messages"][-1]
                question["content"] = question["content"].removeprefix("?").lstrip()
            if builder.has_placeholder(where, row):
                findings.warn(
                    where, "%s only stands in for an answer, so it has none", row["ground_truth"]
                )
                row["ground_truth"] = None
            yield row, response
    findings.report(None)


def _builder(
    file: DataFile,
    columns: Columns,
    add: AddMedia,
    findings: Findings,
    purpose: Purpose = "prompts",
) -> RowBuilder:
    def again() -> Iterator[dict[str, Any]]:
        return (record for _, record in file.records(Findings()))

    return RowBuilder(columns, add, findings, again, is_table=file.is_table, purpose=purpose)


def to_prompt(row: Row) -> Prompt:
    return Prompt(
        id=row["id"],
        messages=to_messages(row["messages"]),
        ground_truth_json=_json(row["ground_truth"]),
        data_source=row.get("data_source", ""),
        columns_json=_json(row.get("columns")),
        plain=row.get("plain", False),
        agent=row.get("agent", ""),
        target=to_messages(row.get("target", [])),
    )


def _json(value: Any) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)
