"""Keeps up with a record that grows, so that each of its lines is parsed only once."""

import io
import math
import secrets
from array import array
from bisect import bisect_right
from pathlib import Path

import numpy as np

from groupmesh.runs.records import Line, parse_record

_MOST_METRICS = 5000


class Tail:
    """Notices a record that was rolled back or replaced by its last line, which has timings."""

    def __init__(self) -> None:
        self._end, self._last_line = 0, b""
        #: Changes whenever lines that were read have gone.
        self.lineage = secrets.token_hex(4)

    def catch_up(self, path: Path) -> None:
        with path.open("rb") if path.exists() else io.BytesIO() as file:
            file.seek(self._end - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._end, self._last_line, self.lineage = 0, b"", secrets.token_hex(4)
                self._forget()
            file.seek(self._end)
            lines = [line for line in file if line.endswith(b"\n")]
        for line in parse_record(lines, path, is_whole=not self._end):
            self._take(line)
        self._end += sum(map(len, lines))
        self._last_line = lines[-1] if lines else self._last_line

    def _forget(self) -> None:
        raise NotImplementedError

    def _take(self, line: Line) -> None:
        raise NotImplementedError


class Lines(Tail):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Line] = []

    def _forget(self) -> None:
        self.lines = []

    def _take(self, line: Line) -> None:
        self.lines.append(line)


class Metrics(Tail):
    """Holds metrics.jsonl by column: each metric's steps, and its values with NaN for null."""

    def __init__(self) -> None:
        super().__init__()
        self._forget()

    @property
    def step(self) -> int:
        return self._steps[-1] if self._steps else 0

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        steps, values = self._columns.get(name, ((), ()))
        return np.array(steps, np.int64), np.array(values, np.float64)

    def ends(self, after: int, count: int) -> list[Line]:
        """Returns the first and the last `count` of the lines that follow a step."""
        steps = self._steps[bisect_right(self._steps, after) :]
        return [self._line(step) for step in sorted({*steps[:count], *steps[-count:]})]

    def _line(self, step: int) -> Line:
        line: Line = {"step": step}
        for name, (steps, values) in self._columns.items():
            if (place := bisect_right(steps, step) - 1) >= 0 and steps[place] == step:
                line[name] = None if math.isnan(values[place]) else values[place]
        return line

    def _forget(self) -> None:
        self._steps = array("q")
        self._columns: dict[str, tuple[array[int], array[float]]] = {}

    def _take(self, line: Line) -> None:
        if not self.step < (step := line.pop("step")) < 2**62:
            return
        self._steps.append(step)
        for name, value in line.items():
            is_number = type(value) in (int, float) and abs(value) < 1e308
            if name not in self._columns and len(self._columns) < _MOST_METRICS:
                self._columns[name] = array("q"), array("d")
            if column := self._columns.get(name):
                column[0].append(step)
                column[1].append(value if is_number else math.nan)
