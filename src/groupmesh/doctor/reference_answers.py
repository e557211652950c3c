"""Puts rows' own answers through a run's reward, to tell a broken scorer from a hard task."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from groupmesh.config import Config
from groupmesh.data.rows import Row, to_prompt
from groupmesh.data.snapshot import read_snapshot
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.types_pb2 import Reward, Trajectory

#: A scorer may want its answer in any of these forms.
FORMS = (
    "{}",
    "The answer is {}.",
    "#### {}",
    "\\boxed{{{}}}",
    "<answer>{}</answer>",
    "Answer: {}",
    "<think>\nI have it.\n</think>\n<answer>\n\\boxed{{{}}}\n</answer>",
)
_ROWS = 16


def own_replies(row: Row) -> list[str]:
    """Returns the row's own answer in each of FORMS, or nothing if it has no answer."""
    truth = row["ground_truth"]
    truth = truth.get("target") if isinstance(truth, dict) else truth
    truth = truth[0] if isinstance(truth, list) and truth else truth
    text = truth if isinstance(truth, str) else json.dumps(truth)
    return [] if truth is None else [form.format(text) for form in FORMS]


def reference_requests(config: Config, rows: Path, run: str = "") -> list[ScoreRequest]:
    """Returns none for a reward that needs a model, an episode or a program."""
    if not config.uses_reward or any(t.name in ("judge", "agent", "code") for t in config.reward):
        return []
    first = itertools.islice(read_snapshot(rows), _ROWS)
    replies = ((row, reply) for row in first for reply in own_replies(row))
    return [
        ScoreRequest(id=n, run=run, prompt=to_prompt(row), trajectory=Trajectory(response=reply))
        for n, (row, reply) in enumerate(replies)
    ]


def reference_metrics(rewards: Sequence[Reward]) -> dict[str, float]:
    """Sums up the rewards of `reference_requests`. A row counts with its best form."""
    rows = [rewards[start : start + len(FORMS)] for start in range(0, len(rewards), len(FORMS))]
    scores = ([reward.value for reward in row if reward.HasField("value")] for row in rows)
    if not (best := [max(values) for values in scores if values]):
        return {"reference_rows": len(rows), "reference_rows_scored": 0} if rows else {}
    return {
        "reference_rows": len(rows),
        "reference_rows_scored": len(best),
        "reference_reward_mean": fmean(best),
        "reference_reward_max": max(best),
    }
