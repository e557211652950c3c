"""From the loss of one node of two to the end of the next step, with a tiny model."""

import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.speed.results import Result
from groupmesh.runs.records import read_record
from tests.support.commands import Project, wait_for
from tests.support.models import make_model

# For the spare ranks to finish their imports, as they have in a run that is under way.
_SETTLING_SECONDS = 25


def measure(folder: Path, arguments: Namespace) -> Iterator[Result]:
    project = Project(folder / "project", make_model(folder / "model"))
    train = project.start("trainer.steps=1000000", "trainer.max_nodes=2")

    def ranks() -> list[int]:
        return [line["ranks"] for line in read_record(project.run / "metrics.jsonl")]

    try:
        wait_for(lambda: ranks()[-1:] == [2])
        time.sleep(_SETTLING_SECONDS)
        children = psutil.Process(train.pid).children()
        host = next(child for child in children if "groupmesh_trainer" in child.cmdline())
        host.suspend()  # Or `train` would start it again.
        for process in host.children(recursive=True):
            process.kill()
        lost = time.monotonic()
        wait_for(lambda: ranks()[-1:] == [1])
        seconds = time.monotonic() - lost
    finally:
        train.kill()
        train.wait()
    yield Result("From a node's loss to the next step", "LoRA", seconds, 5, " s", at_most=True)
