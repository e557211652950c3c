"""The update of a group of GSM8K's size, as a share of this machine's matmul peak."""

import multiprocessing
import os
import time
import timeit
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from benchmarks.common import arithmetic_config
from benchmarks.gpu.bench import Batch
from benchmarks.gpu.shapes import Shape
from benchmarks.gpu.update import random_groups
from benchmarks.speed.results import Result
from groupmesh.config import load_config
from groupmesh.local.mesh import KEEP_MEMORY
from groupmesh.models.matmul import matmul
from groupmesh.models.native import avx
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.loop.learner import Learner

_SMOLLM2 = Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True)
_RANK, _PROMPT, _SAMPLES, _RESPONSE, _SIDE = 16, 90, 8, 256, 2048


def _peak(dtype: torch.dtype) -> float:
    """Returns the operations a second of MKL, oneDNN or our kernel, in the best of all calls."""
    square = torch.randn(_SIDE, _SIDE, dtype=dtype)
    calls = [lambda: square @ square, lambda: matmul(square, square)]
    if avx.suits(square):
        calls.append(
            lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], "")
        )
    return 2 * _SIDE**3 / min(min(timeit.repeat(call, number=1, repeat=10)) for call in calls)


def _measure(folder: Path) -> Result:
    keys = ["rollout.prompts_per_step=1", f"rollout.response_length={_RESPONSE}"]
    learner = Learner(
        load_config(arithmetic_config(folder, None), keys), Ranks(torch.device("cpu"))
    )
    for step in (1, 2):
        groups = random_groups(Batch(1, _SAMPLES, _PROMPT, _RESPONSE), _SMOLLM2.vocabulary, step)
        started = time.monotonic()
        learner.learn(groups)
        seconds = time.monotonic() - started
    rate = _SMOLLM2.lora_update_flops(_RANK, _PROMPT, _SAMPLES, _RESPONSE) / seconds
    peak = _peak(learner.policy.dtype)
    figures = f"{seconds:.1f} s, at {rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s"
    return Result("The update's share of the peak", figures, 100 * rate / peak, 60, "%")


def measure(folder: Path, arguments: Namespace) -> Iterator[Result]:
    """Uses a new process, to have a rank's allocator settings."""
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, KEEP_MEMORY), ProcessPoolExecutor(1, spawn) as process:
        result = process.submit(_measure, folder).result()
    yield result
