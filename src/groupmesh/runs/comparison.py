"""`groupmesh compare`: the held-out prompts that one step won and lost against another."""

import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from groupmesh.errors import UserError
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.eval_episodes import by_prompt, evaluations_of, stored
from groupmesh.runs.eval_figures import sign_test
from groupmesh.runs.records import Line
from groupmesh.runs.references import best_of, parse_reference

log = logging.getLogger(__name__)


def compare(before: str, after: str) -> list[Line]:
    """Returns a line for each prompt whose share of correct episodes differs, and logs the sum."""
    old_files, new_files = _evaluations(before), _evaluations(after)
    shared = next((curve for curve in reversed(new_files) if curve in old_files), None)
    if not shared:
        log.warning("they were evaluated with other rows or settings, which may explain a change")
    files = (found[shared or next(reversed(found))] for found in (old_files, new_files))
    if not (result := won_and_lost(*files)):
        raise UserError(f"{before} and {after} were evaluated on no prompt in common")
    log.info("%s", result.summary)
    return list(result.prompts.values())


@dataclass(frozen=True)
class Comparison:
    summary: str
    #: By their keys, those that were won first.
    prompts: dict[str, Line]


def won_and_lost(before: Path, after: Path) -> Comparison | None:
    """Compares two evaluations' episodes, unless they have no prompt in common."""
    old, new = by_prompt(before), by_prompt(after)
    if not (keys := [key for key in new if key in old]):
        return None
    won, lost = dict[str, Line](), dict[str, Line]()
    for key in keys:
        first, second = _share(old[key]), _share(new[key])
        if first != second:
            (won if second > first else lost)[key] = {
                "outcome": "won" if second > first else "lost",
                **{name: new[key][0][name] for name in ("prompt_id", "data_source", "prompt")},
                "before": _side(old[key], first > second),
                "after": _side(new[key], second > first),
            }
    first, second = (fmean(_share(groups[key]) for key in keys) for groups in (old, new))
    summary = (
        f"Accuracy went from {first:.1%} to {second:.1%} on {len(keys)} prompts: {len(won)} won, "
        f"{len(lost)} lost (sign test: p = {sign_test(len(won), len(lost)):.2g})"
    )
    return Comparison(summary, won | lost)


def _evaluations(reference: str) -> dict[str, Path]:
    """A step's episodes outlast its checkpoint, so it need not be kept."""
    run, step = parse_reference(reference)
    (directory := RunDirectory(run)).read()
    if step == "best":
        step = best_of(directory)
    if step is None:
        step = max((at for at, _, _ in stored(directory.eval_episodes)), default=0)
    return evaluations_of(directory, step)


def _share(group: list[Line]) -> float:
    return fmean(line["correct"] for line in group)


def _side(group: list[Line], is_better: bool) -> Line:
    """Shows a correct episode of the better side, and a wrong one of the other."""
    shown = next(line for line in group if line["correct"] == is_better)
    return {"accuracy": _share(group)} | {k: shown[k] for k in ("response", "reward", "error")}
