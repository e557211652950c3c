"""A run's episodes: a Parquet file for each step, with plain columns and the messages whole."""

import itertools
import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from groupmesh.errors import UserError
from groupmesh.formats import object_store
from groupmesh.formats.storage import FORMAT
from groupmesh.process.tracing import trace_id
from groupmesh.protocol.narration import word
from groupmesh.protocol.prompts import last_message
from groupmesh.protocol.trajectories import sampled_tokens
from groupmesh.v1.types_pb2 import FinishReason, Group

_SCHEMA = pa.schema(
    [
        *((name, pa.int64()) for name in ("step", "slot", "index")),
        *((name, pa.string()) for name in ("prompt_id", "data_source", "prompt", "response")),
        ("reward", pa.float64()),
        ("error", pa.string()),
        ("components", pa.map_(pa.string(), pa.float64())),
        ("stop_reason", pa.string()),
        *((name, pa.int64()) for name in ("turns", "sampled_tokens")),
        ("trace_id", pa.string()),
        *((name, pa.binary()) for name in ("prompt_pb", "trajectory_pb")),
    ],
    metadata={"groupmesh.format": str(FORMAT)},
)
_ROWS_AT_ONCE = 1024
PLAIN_COLUMNS = [name for name in _SCHEMA.names if not name.endswith("_pb")]


def step_file(folder: Path, step: int) -> Path:
    return folder / f"{step:08}.parquet"


def kept_steps(folder: Path) -> list[int]:
    names = object_store.children(folder)
    return sorted(int(name[:-8]) for name in names if re.fullmatch(r"[0-9]+\.parquet", name))


class EpisodeWriter:
    """Rolls back to a step first. Past the budget, the oldest steps go."""

    def __init__(self, folder: Path, last_step: int, budget_bytes: int) -> None:
        self._folder, self._budget = folder, budget_bytes
        self._kept: deque[tuple[Path, int]] = deque()
        sizes = object_store.sizes(folder)
        for step in kept_steps(folder):
            if step > last_step:
                object_store.remove(step_file(folder, step))
            else:
                self._kept.append((path := step_file(folder, step), sizes.get(path.name, 0)))
        self._bytes = sum(size for _, size in self._kept)
        if budget_bytes:
            _SCHEMA.empty_table()  # pyarrow's first imports pandas, which would hold up a step.

    def write(self, step: int, groups: Sequence[Group]) -> None:
        if not self._budget:
            return
        self._folder.mkdir(exist_ok=True)
        # Readers of a folder pass over a name that starts with a dot.
        path, draft = step_file(self._folder, step), self._folder / ".draft"
        options = {"compression": "zstd", "write_statistics": ["step", "reward"]}
        with pq.ParquetWriter(draft, _SCHEMA, **options) as file:
            rows = _rows(step, groups)
            while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                file.write_table(pa.Table.from_pylist(some, _SCHEMA))
        draft.replace(path)
        self._kept.append((path, path.stat().st_size))
        self._bytes += self._kept[-1][1]
        object_store.push(path)
        object_store.evict(path)
        while self._bytes > self._budget and len(self._kept) > 1:
            oldest, size = self._kept.popleft()
            object_store.remove(oldest)
            self._bytes -= size


def _rows(step: int, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for group in groups:
        prompt = group.prompt
        shared = {
            "step": step,
            "slot": group.slot,
            "prompt_id": prompt.id,
            "data_source": prompt.data_source,
            "prompt": last_message(prompt),
            "trace_id": trace_id(group.traceparent) or None,
            "prompt_pb": prompt.SerializeToString(),
        }
        for index, episode in enumerate(group.trajectories):
            reward = episode.reward
            yield shared | {
                "index": index,
                "response": episode.response,
                "reward": reward.value if reward.HasField("value") else None,
                "error": reward.error or group.error or None,
                "components": sorted(reward.components.items()),
                "stop_reason": word(FinishReason, episode.stop_reason),
                "turns": episode.turns,
                "sampled_tokens": sampled_tokens(episode),
                "trajectory_pb": episode.SerializeToString(),
            }


def read_step(folder: Path, step: int, *, whole: bool = False) -> list[dict[str, Any]]:
    """Returns no rows if the step has gone or a crash tore its file. `whole` adds the messages."""
    try:
        with pq.ParquetFile(path := step_file(folder, step)) as file:
            if int(file.schema_arrow.metadata[b"groupmesh.format"]) > FORMAT:
                raise UserError(f"{path} has a newer format. Upgrade groupmesh to open it")
            rows: list[dict[str, Any]] = file.read(None if whole else PLAIN_COLUMNS).to_pylist()
    except (OSError, pa.ArrowInvalid):
        return []
    return [row | {"components": dict(row["components"])} for row in rows]


@dataclass(frozen=True)
class Filter:
    steps: range = range(2**62)
    min_reward: float | None = None
    max_reward: float | None = None
    stop_reason: str | None = None
    data_source: str | None = None
    #: Is looked for, in any case, in the prompt, its id, the response and the error.
    text: str = ""
    only_failed: bool = False

    def passes(self, row: dict[str, Any]) -> bool:
        reward = math.nan if row["reward"] is None else row["reward"]
        return (
            (self.min_reward is None or reward >= self.min_reward)
            and (self.max_reward is None or reward <= self.max_reward)
            and self.stop_reason in (None, row["stop_reason"])
            and self.data_source in (None, row["data_source"])
            and not (self.only_failed and not row["error"])
            and (not self.text or self._has_text(row))
        )

    def _has_text(self, row: dict[str, Any]) -> bool:
        keys = ("prompt_id", "prompt", "response", "transcript", "error")
        return any(self.text.casefold() in (row.get(key) or "").casefold() for key in keys)


def find_episodes(
    folder: Path, wanted: Filter, *, whole: bool = False, newest_first: bool = False
) -> Iterator[dict[str, Any]]:
    for step in sorted(kept_steps(folder), reverse=newest_first):
        if step in wanted.steps:
            yield from filter(wanted.passes, read_step(folder, step, whole=whole))
