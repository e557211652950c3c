"""Advantages for 100,000 responses of 64 tokens, beside GRPO as a Python loop over rows."""

import sys
import time
from collections import defaultdict
from functools import partial
from timeit import repeat

import torch

from groupmesh.config.algorithm import ADVANTAGE_OPTIONS
from groupmesh_trainer.algorithms import advantages

ROWS = 100_000


def row_by_row(rewards: torch.Tensor, mask: torch.Tensor, groups: list[str]) -> torch.Tensor:
    scores, members = rewards.sum(-1), defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    moments = {group: torch.std_mean(scores[rows]) for group, rows in members.items()}
    for row, group in enumerate(groups):
        scores[row] = (scores[row] - moments[group][1]) / (moments[group][0] + 1e-6)
    return scores[:, None] * mask


def main() -> None:
    torch.manual_seed(0)
    mask = torch.arange(64) < torch.randint(1, 65, (ROWS, 1))
    inputs = (
        torch.rand(ROWS, 64) * mask,
        mask,
        [f"p{n // 8}" for n in torch.randperm(ROWS).tolist()],
    )
    started = time.perf_counter()
    expected = row_by_row(*inputs)
    print(f"{'grpo, row by row':30} {time.perf_counter() - started:.3f} s")
    torch.testing.assert_close(advantages("grpo", *inputs), expected, atol=1e-4, rtol=0)
    slowest = 0.0
    for name in ADVANTAGE_OPTIONS:
        seconds = sorted(repeat(partial(advantages, name, *inputs), number=1, repeat=3))[1]
        slowest = max(slowest, seconds)
        print(f"{name:30} {seconds:.3f} s")
    sys.exit(slowest >= 1)


if __name__ == "__main__":
    main()
