"""A run's records are files of JSON lines, which describe the surviving lineage only."""

import json
import logging
import math
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from groupmesh.formats.storage import commit

log = logging.getLogger(__name__)
Line = dict[str, Any]
#: A metric of one data source is named `source/NAME/METRIC`.
OF_SOURCE = "source/"
# The key that counts the lines of a record without gaps, and its first value.
_COUNTERS = {"metrics.jsonl": ("step", 1), "ledger.jsonl": ("slot", 0)}


def parse_record(
    file: Iterable[bytes], path: Path, key: str | None = "step", *, is_whole: bool = True
) -> Iterator[Line]:
    """Yields the lines that have a whole number at `key`, and warns of damage and of gaps.

    A half-written last line is no damage, and is left out in silence. Where only a part of a
    record is given, gaps are not looked for.
    """
    counter, expected = _COUNTERS.get(path.name if is_whole else "", ("", 0))
    for number, text in enumerate(file, 1):
        if not text.endswith(b"\n") or not text.strip():
            continue
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            line = None
        if type(line) is not dict or any(
            k and type(line.get(k)) is not int for k in (key, counter)
        ):
            where = f"line {number}" if is_whole else "a new line"
            _warn_once(f"{path}, {where}: is damaged, and is skipped")
            expected += 1
            continue
        # A slot that was trained out of order has a `place` in the ledger besides.
        place = line["place"] if type(line.get("place")) is int else line.get(counter, 0)
        if counter and place > expected:
            missing = f"{counter} {expected}" + f" to {place - 1}" * (place > expected + 1)
            _warn_once(f"{path}, line {number}: follows a gap, where {missing} is missing")
        expected = place + 1 if counter else 0
        yield line


def read_record(path: Path, key: str | None = "step") -> Iterator[Line]:
    """Yields a record's lines. A missing file has none."""
    if path.exists():
        with path.open("rb") as file:
            yield from parse_record(file, path, key)


@lru_cache(maxsize=1024)
def _warn_once(text: str) -> None:
    log.warning("%s", text)


class RecordFile:
    """Appends to a file after rolling it back to a step.

    The rollback makes a new file, so a fenced trainer that still has the old one open writes
    where nobody reads.
    """

    def __init__(self, path: Path, last_step: int) -> None:
        draft = path.with_suffix(".draft")
        draft.unlink(missing_ok=True)
        self._file = draft.open("w", encoding="utf-8")
        for line in read_record(path):
            if line["step"] <= last_step:
                self._file.write(_encoded(line))
        self._file.flush()
        commit(draft, path)

    def append(self, *lines: dict[str, Any]) -> None:
        self._file.writelines(map(_encoded, lines))
        self._file.flush()

    def make_durable(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def write_record(path: Path, lines: Iterable[Line]) -> None:
    """Replaces a record, whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.unlink(missing_ok=True)
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(map(_encoded, lines))
    commit(draft, path)


def _encoded(line: Line) -> str:
    # JSON has no NaN.
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in line.items()
    }
    return json.dumps(finite, ensure_ascii=False) + "\n"
