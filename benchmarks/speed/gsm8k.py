"""GSM8K beside TRL: tokens trained in a second, and peak memory."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import MODEL
from benchmarks.speed import runs
from benchmarks.speed.results import Result, mean

# A small model gets nearly all wrong, and groupmesh skips groups with no signal. This tie-break
# leaves it none to skip, so both sides train on every token.
_REWARD = """
import zlib
from groupmesh_services.reward.scorers.maths import score_math

def score(text, truth):
    return score_math(text, truth) + zlib.crc32(text.encode()) / 2**32 / 100

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return score(solution_str, ground_truth)
"""


def measure(folder: Path, arguments: Namespace) -> Iterator[Result]:
    config = _config(folder, arguments)
    ours, peer = runs.ours(config, "ours"), runs.trl(config, "trl", arguments.trl)
    yield _throughput("GSM8K", ours.steps, peer.steps, 8)
    figures = f"groupmesh {ours.peak_gb:.2f} GB, TRL {peer.peak_gb:.2f} GB"
    yield Result("GSM8K's peak memory", figures, ours.peak_gb / peer.peak_gb, 0.5, at_most=True)


def _throughput(work: str, ours: list[dict], theirs: list[dict], target: float) -> Result:
    rates = [mean(steps, "trained_tokens") / mean(steps, "seconds") for steps in (ours, theirs)]
    figures = "; ".join(
        f"{name} {rate:.0f} tokens trained a second, in steps of {mean(steps, 'seconds'):.1f} s"
        for name, rate, steps in zip(("groupmesh", "TRL"), rates, (ours, theirs), strict=True)
    )
    sampling, update = mean(ours, "sampling_seconds"), mean(ours, "update_seconds")
    stages = f". Ours: sampling {sampling:.1f} s, update {update:.1f} s"
    return Result(work, figures + stages, rates[0] / rates[1], target)


def _config(folder: Path, arguments: Namespace) -> Path:
    rows = arguments.gsm8k and str(arguments.gsm8k.resolve() / "train.jsonl")
    config = {
        "model": MODEL,
        "output_dir": "run",
        "data": {"train": rows or {"dataset": "openai/gsm8k", "subset": "main"}},
        "rollout": {"prompts_per_step": 4, "group_size": 8, "response_length": 256},
        "reward": "reward.py",
        "trainer": {"steps": arguments.gsm8k_steps, "learning_rate": 1e-5},
    }
    (folder / "reward.py").write_text(_REWARD)
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"
