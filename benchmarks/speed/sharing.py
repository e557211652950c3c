"""The update of eight short answers to a prompt of 1,000 tokens, with and without sharing it."""

import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import arithmetic_config
from benchmarks.gpu.bench import Batch
from benchmarks.gpu.update import random_groups
from benchmarks.speed.results import Result
from groupmesh.config import load_config
from groupmesh.models.loading import pick_device
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.loop.learner import Learner


def measure(folder: Path, arguments: Namespace) -> Iterator[Result]:
    def seconds(*overrides: str) -> float:
        config = load_config(
            arithmetic_config(folder, None), ["rollout.prompts_per_step=1", *overrides]
        )
        learner = Learner(config, Ranks(pick_device()))
        learner.learn(random_groups(Batch(1, 8, 10, 24), 40_000, 1))
        started = time.monotonic()
        learner.learn(random_groups(Batch(1, 8, 1000, 24), 40_000, 2))
        return time.monotonic() - started

    shared, apart = seconds(), seconds("trainer.micro_batch_size=1")
    yield Result(
        "A shared prompt's update", f"{shared:.1f} s, and {apart:.1f} s apart", apart / shared, 4
    )
