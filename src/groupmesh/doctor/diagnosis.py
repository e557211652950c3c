"""A run's diagnosis, which `doctor` prints and the page shows."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from groupmesh.doctor.checks import RECENT_STEPS, Finding, Row, examine
from groupmesh.runs.changes import last_change
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.history import Metrics

_EPISODES_SEARCHED = 4096


@dataclass(frozen=True)
class Diagnosis:
    #: By question. There are none until a step has been trained under the present config.
    findings: dict[str, Finding]
    #: The steps that it is about.
    steps: range


def diagnose(
    directory: RunDirectory, metrics: Metrics, references: Mapping[str, float] | None = None
) -> Diagnosis:
    """Examines the first and the latest steps since the config last changed.

    `references` are figures of reference answers, which replace those that the trainer noted.
    """
    config, after = directory.read().config, last_change(directory)
    if after is None or not (steps := metrics.ends(after, 2 * RECENT_STEPS)):
        return Diagnosis({}, range(0))
    if references:
        steps[-1] = {k: v for k, v in steps[-1].items() if not k.startswith("reference_")}
        steps[-1] |= references
    return Diagnosis(examine(steps, config), range(steps[0]["step"], steps[-1]["step"] + 1))


def example(finding: Finding, steps: range, episodes_of: Callable[[int], Iterable[Row]]) -> Row:
    """Returns a recent episode that shows a problem, or an empty one."""
    rows = (row for step in reversed(steps[-RECENT_STEPS:]) for row in episodes_of(step))
    return next(filter(finding.shows, itertools.islice(rows, _EPISODES_SEARCHED)), {})
