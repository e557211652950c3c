"""`groupmesh doctor`: the diagnosis, with reference answers put through the run's own scorer."""

import logging
from functools import partial
from pathlib import Path

from groupmesh.config import Config
from groupmesh.doctor.diagnosis import diagnose, example
from groupmesh.doctor.reference_answers import reference_metrics, reference_requests
from groupmesh.errors import GroupmeshError
from groupmesh.local.score import score_requests
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.episodes import read_step
from groupmesh.runs.history import Metrics
from groupmesh.runs.status import status_of
from groupmesh.v1.types_pb2 import Reward

log = logging.getLogger(__name__)


def report(run_dir: Path) -> tuple[list[str], bool]:
    """Returns the lines to print, and whether all is well."""
    directory, metrics = RunDirectory(run_dir), Metrics()
    run, status = directory.read(), status_of(directory)
    config, since = run.config, " since the config was last changed" if run.changes else ""
    metrics.catch_up(directory.metrics)
    lines = [f"The run has {status.state}: {status.reason}"] if status.has_broken_off else []
    if not diagnose(directory, metrics).steps:
        stuck = f"If it seems stuck, see {directory.logs}"
        return [*lines, f"No step has been trained{since or ' yet'}. {stuck}"], True
    found = diagnose(directory, metrics, _references(directory, config))
    if since:
        lines.append(f"This is about the steps{since}, from step {found.steps[0]} on.")
    for number, (question, finding) in enumerate(found.findings.items(), 1):
        verdict = f"PROBLEM. {finding.problem}" if finding.problem else finding.verdict
        lines += [
            f"{number}. {question} {verdict}.",
            f"   {finding.figures[0].upper()}{finding.figures[1:]}.",
        ]
        if finding.problem:
            if row := example(finding, found.steps, partial(read_step, directory.episodes)):
                outcome = row["error"] or (
                    "no reward" if row["reward"] is None else f"reward {row['reward']:g}"
                )
                lines.append(
                    f"   Step {row['step']}, slot {row['slot']}: {row['prompt']!r:.150} -> "
                    f"{row['response']!r:.300} ({outcome})"
                )
            lines.append(f"   To do: {finding.advice}")
    if is_well := not any(finding.problem for finding in found.findings.values()):
        return lines, is_well
    further = f", with trainer.steps above {config.trainer.steps}" * (
        found.steps[-1] >= config.trainer.steps
    )
    return [
        *lines,
        f"Make the change, and train again{further}. The run goes on from its checkpoint.",
    ], is_well


def _references(directory: RunDirectory, config: Config) -> dict[str, float]:
    rewards: list[Reward] = []
    try:
        if requests := reference_requests(config, directory.train_rows):
            score_requests(config, requests, rewards.append)
    except (GroupmeshError, OSError) as error:
        log.warning("the reference answers cannot be tried: %s", error)
        return {}
    return reference_metrics(rewards)
