"""A step on the tuned path beside the same step through transformers' own forward pass.

Each model has about 100M random weights. A step samples 4 x 8 x 24 tokens after prompts of 45, of
which 30 are common to all, and trains an adapter on them. It runs in one process, with no services.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from groupmesh.config import Config
from groupmesh.local.mesh import KEEP_MEMORY, scratch_folder
from groupmesh.models import architecture
from groupmesh.models.loading import load_model, pick_device
from groupmesh.v1 import types_pb2 as pb
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh_services.engine.builtin.job import Job
from groupmesh_services.engine.builtin.scheduler import Scheduler
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.loop.learner import Learner

TARGET = 3
_COMMON = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "num_hidden_layers": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_experts_per_tok": 2}
FAMILIES = {
    "gemma3_text": {"intermediate_size": 2048, "sliding_window": 32},
    "qwen3_moe": {**_EXPERTS, "num_experts": 8, "moe_intermediate_size": 256},
    "gpt_oss": {**_EXPERTS, "num_local_experts": 8, "intermediate_size": 256, "sliding_window": 32},
    "qwen3_5_text": {
        "intermediate_size": 1792,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
    },
}


def write_model(folder: Path, kind: str, **sizes: int) -> int:
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **_COMMON | FAMILIES[kind] | sizes)
    model = AutoModelForCausalLM.from_config(config)
    model.bfloat16().save_pretrained(folder)
    return model.num_parameters()


def sample(scheduler: Scheduler, step: int, policy: pb.PolicyVersion | None) -> list[pb.Group]:
    groups, jobs = [pb.Group() for _ in range(4)], []
    for seed in range(32):
        prompt = [*range(30), *range(start := 100 * step + 20 * (seed // 8), start + 15)]
        sampling = pb.Sampling(temperature=1, top_p=1, max_tokens=24)
        request = GenerateRequest(token_ids=prompt, sampling=sampling, seed=seed, policy=policy)
        episode = groups[seed // 8].trajectories.add(reward=pb.Reward(value=seed % 2))
        segments = episode.sequences.add().segments
        segments.add(token_ids=prompt)
        jobs.append(
            Job(
                request,
                lambda done, segments=segments: segments.add(
                    token_ids=done.token_ids, sampled=pb.Sampled(logprobs=done.logprobs)
                ),
            )
        )
        scheduler.submit(jobs[-1])
    while not all(job.done for job in jobs):
        scheduler.advance()
    return groups


def seconds(model: Path, scratch: Path, steps: int, **trainer: str) -> tuple[float, float, float]:
    """Returns the median seconds of sampling and of the update, and the last `logprob_gap`."""
    data, device = {"train": "unused.jsonl"}, pick_device()
    config = Config(
        model=str(model), output_dir=str(scratch), data=data, reward="math", trainer=trainer
    )
    (ranks := Ranks(device)).join(None)  # It prepares the device.
    learner = Learner(config, ranks)
    on_host = load_model(model, learner.policy.dtype, torch.device("cpu"))
    scheduler, policy, times = Scheduler(on_host, config.engine, None, device), None, []
    for step in range(1, steps + 2):
        began = time.perf_counter()
        groups = sample(scheduler, step, policy)
        sampled = time.perf_counter()
        gap = learner.learn(groups)["logprob_gap"]
        policy = learner.publish(scratch / str(step), pb.PolicyVersion(step=step))
        times.append((sampled - began, time.perf_counter() - sampled))
    sampling, update = map(median, zip(*times[1:], strict=True))
    return sampling, update, gap


def compare(kind: str, folder: Path, steps: int, **sizes: int) -> tuple[float, float, str]:
    """Returns how many times as fast the tuned path is, its `logprob_gap`, and the figures."""
    parameters, found = write_model(folder / kind, kind, **sizes), []
    for path in ("tuned", "slow"):
        off = patch.object(architecture, "_PLUGGABLE_DECODERS", ())
        with off if path == "slow" else nullcontext():
            found.append(seconds(folder / kind, folder / f"{kind}-{path}", steps))
    (sampling, update, gap), (slow_sampling, slow_update, _) = found
    ratio = (slow_sampling + slow_update) / (sampling + update)
    figures = (
        f"{kind}, {parameters / 1e6:.0f}M: sampling {sampling:.2f} s against {slow_sampling:.2f}, "
        f"update {update:.2f} against {slow_update:.2f}: {ratio:.2f}x. logprob_gap {gap:.1g}"
    )
    return ratio, gap, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(FAMILIES))
    parser.add_argument("--steps", type=int, default=3, help="after one that is not counted")
    given, ratios = parser.parse_args(), []
    os.environ.update(KEEP_MEMORY)  # As a mesh does. Only a new process reads it.
    with scratch_folder() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
        for kind in given.kinds:
            ratio, _, figures = process.submit(compare, kind, folder, given.steps).result()
            print(figures, flush=True)
            ratios.append(ratio)
    sys.exit(min(ratios) < TARGET)


if __name__ == "__main__":
    main()
