"""Finds episodes across steps: by a filter, by their prompt, or by what two evaluations won."""

import json
import time
from collections.abc import Iterator
from typing import Any

from groupmesh.errors import UserError
from groupmesh.media.marks import shortened
from groupmesh.runs.comparison import won_and_lost
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.episodes import Filter, read_step, step_file
from groupmesh.runs.eval_episodes import by_prompt
from groupmesh.runs.records import Line, parse_record, read_record
from groupmesh.ui.curves import evaluation_id
from groupmesh.ui.groups import evaluation_file, mean_reward
from groupmesh.ui.sources import Source

# A search answers with this many episodes or after this time, and says where to go on.
_PAGE, _SECONDS = 100, 2
_VISITS, _CHANGED_PROMPTS = 200, 500
_EXCERPT = 240


def search(
    source: Source, run: str, wanted: Filter, held_out: bool, start: tuple[int, int] | None = None
) -> dict[str, Any]:
    """Goes from the newest step back. `start` is a `next` of before: a file, and a row in it."""
    directory, deadline = source.directory(run), time.monotonic() + _SECONDS
    results = list(read_record(directory.evaluations)) if held_out else []
    files = range(len(results)) if held_out else source.kept_steps(run)
    found: list[Line] = []
    for number in reversed(files):
        if start and number > start[0]:
            continue
        if time.monotonic() > deadline:
            return {"episodes": found, "next": [number, 0]}
        if held_out:
            evaluation = evaluation_id(results[number])
            rows = list(read_record(evaluation_file(source, run, directory, evaluation)))
        else:
            evaluation, rows = "", _step(source, run, directory, number)
        for place in range(start[1] if start and number == start[0] else 0, len(rows)):
            if wanted.passes(row := rows[place]):
                if len(found) == _PAGE:
                    return {"episodes": found, "next": [number, place]}
                found.append(_hit(row, evaluation, wanted.text))
    return {"episodes": found, "next": None}


def follow(source: Source, run: str, prompt_id: str, held_out: bool) -> dict[str, Any]:
    """Returns the latest times at which a prompt was trained, or else evaluated."""
    directory = source.directory(run)
    visits = (_evaluated if held_out else _trained)(source, run, directory, prompt_id)
    latest = [visit for _, visit in zip(range(_VISITS + 1), visits, strict=False)]
    return {"visits": latest[:_VISITS][::-1], "has_earlier": len(latest) > _VISITS}


def changes_between(source: Source, before: tuple[str, str], after: tuple[str, str]) -> Line:
    """Each side is a run and one of its evaluations."""
    files = [evaluation_file(source, run, source.directory(run), e) for run, e in (before, after)]
    if not (result := won_and_lost(*files)):
        raise UserError("these evaluations' episodes are not kept, or have no prompt in common")
    prompts = [
        line
        | {"key": key, "prompt": line["prompt"][:_EXCERPT]}
        | {s: line[s] | {"response": _excerpt(line[s]["response"])} for s in ("before", "after")}
        for key, line in result.prompts.items()
    ]
    won, lost = ([p for p in prompts if p["outcome"] == outcome] for outcome in ("won", "lost"))
    return {
        "summary": result.summary,
        "is_same_curve": before[1].partition("-")[2] == after[1].partition("-")[2],
        "prompts": won[:_CHANGED_PROMPTS] + lost[:_CHANGED_PROMPTS],
        "left_out": sum(max(len(part) - _CHANGED_PROMPTS, 0) for part in (won, lost)),
    }


def _step(source: Source, run: str, directory: RunDirectory, step: int) -> list[Line]:
    source.file(run, step_file(directory.episodes, step))
    return read_step(directory.episodes, step)


def _trained(source: Source, run: str, directory: RunDirectory, prompt_id: str) -> Iterator[Line]:
    needle = json.dumps({"prompt_id": prompt_id}, ensure_ascii=False)[1:-1].encode()
    if not source.file(run, directory.ledger).exists():
        return
    with directory.ledger.open("rb") as file:
        own = [line for line in file if needle in line]
    for line in parse_record(reversed(own), directory.ledger, is_whole=False):
        group = [
            r for r in _step(source, run, directory, line["step"]) if r["slot"] == line["slot"]
        ]
        yield _visit(group) | {k: line[k] for k in ("step", "status")} | {"key": str(line["slot"])}


def _evaluated(source: Source, run: str, directory: RunDirectory, prompt_id: str) -> Iterator[Line]:
    for line in reversed(list(read_record(directory.evaluations))):
        groups = by_prompt(evaluation_file(source, run, directory, evaluation_id(line)))
        for key, group in groups.items():
            if group[0]["prompt_id"] == prompt_id:
                status = f"{sum(episode['correct'] for episode in group)} of {len(group)} correct"
                where = {"step": line["step"], "evaluation": evaluation_id(line), "key": key}
                yield _visit(group) | where | {"status": status}


def _visit(group: list[Line]) -> Line:
    """Sums up a group by its best episode. One that is no longer kept has none."""
    if not group:
        return {"reward": None}
    best = max(group, key=lambda row: float("-inf") if row["reward"] is None else row["reward"])
    texts = {"prompt": shortened(best["prompt"]), "response": _excerpt(best["response"])}
    return {"reward": mean_reward(group), **texts}


def _hit(row: Line, evaluation: str, text: str) -> Line:
    return {
        **{key: row[key] for key in ("step", "index", "reward", "stop_reason", "data_source")},
        "evaluation": evaluation,
        "key": row["prompt_key"] if evaluation else str(row["slot"]),
        "prompt": _excerpt(shortened(row["prompt"]), text),
        "response": _excerpt(row["error"] or row["response"], text),
    }


def _excerpt(text: str, around: str = "") -> str:
    found = text.casefold().find(around.casefold())
    start = max(found - _EXCERPT // 3, 0) if len(text) > _EXCERPT else 0
    return "…" * bool(start) + text[start : start + _EXCERPT] + "…" * (start + _EXCERPT < len(text))
