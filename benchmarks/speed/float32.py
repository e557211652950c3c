"""An arithmetic step as on a processor without bfloat16. On one, `arithmetic` measures it."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import arithmetic_config
from benchmarks.speed import runs
from benchmarks.speed.arithmetic import compare_steps
from benchmarks.speed.results import Result
from groupmesh.process.hardware import cpu_has_bfloat16


def measure(folder: Path, arguments: Namespace) -> Iterator[Result]:
    if cpu_has_bfloat16():
        config = arithmetic_config(folder, arguments.data)
        keys = f"trainer.steps={arguments.steps}", "dtype=float32"
        ours, peer = runs.ours(config, "ours", *keys), runs.trl(config, "trl", arguments.trl, *keys)
        yield compare_steps(ours, peer, "float32")
