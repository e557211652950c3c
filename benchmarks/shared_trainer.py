"""Four runs whose episodes wait on a tool: on the shared trainer, and one after another."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import MODEL, arithmetic_config, shared_mesh
from groupmesh.client import Client
from groupmesh.v1.runs_pb2 import RUN_STATE_SUCCEEDED

AGENT = """
import asyncio
from groupmesh.agents import AgentLoop, register

@register("waits")
class Waits(AgentLoop):
    async def run(self, episode):
        await asyncio.sleep({seconds})
        await episode.chat()
"""
SHAPE = ["rollout.prompts_per_step=2", "rollout.group_size=4", "rollout.response_length=12"]


def trainers_memory(up: psutil.Process) -> int:
    """Sums the shared trainer, the hosts, torchrun and the ranks, with shared pages once."""
    total = 0
    for process in up.children(recursive=True):
        with suppress(psutil.Error):
            if any(word.startswith("groupmesh_trainer") for word in process.cmdline()):
                total += process.memory_full_info().pss
    return total


def train(
    client: Client, up: psutil.Process, config: Path, runs: int, *keys: str
) -> tuple[float, float, int]:
    """Returns the seconds until the first step begins and until the end, and the peak memory."""
    started, peak = time.monotonic(), 0

    def follow(seed: int) -> float:
        first = 0.0
        for run in client.watch(client.submit(config, [*SHAPE, f"seed={seed}", *keys]).name):
            if run.step and not first:
                first = time.monotonic() - started - run.metrics["seconds"]
        assert run.state == RUN_STATE_SUCCEEDED, run.error
        return first

    with ThreadPoolExecutor(runs) as threads:
        jobs = [threads.submit(follow, seed) for seed in range(runs)]
        while not all(job.done() for job in jobs):
            peak = max(peak, trainers_memory(up))
            time.sleep(0.5)
    return min(job.result() for job in jobs), time.monotonic() - started, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--tool-seconds", type=float, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        config = arithmetic_config(folder := Path(scratch), None)
        (folder / "agent.py").write_text(AGENT.format(seconds=arguments.tool_seconds))
        keys = "rollout.agents=agent.py", "rollout.agent=waits", f"trainer.steps={arguments.steps}"
        with shared_mesh(folder / "shared", f"model={MODEL}") as running:
            train(*running, config, 1, "trainer.steps=1")
            first = sorted(train(*running, config, 1, "trainer.steps=1")[0] for _ in range(3))[1]
            _, together, of_four = train(*running, config, 4, *keys)
        with shared_mesh(folder / "own", f"model={MODEL}", "--no-shared-trainer") as running:
            cold = train(*running, config, 1, "trainer.steps=1")[0]
            _, in_turn, of_one = train(*running, config, 4, *keys)
    steps = 4 * arguments.steps * 3600
    print(
        f"Steps an hour: {steps / together:.0f} shared, {steps / in_turn:.0f} one after another: "
        f"{in_turn / together:.1f}x (target 2.5x)\n"
        f"The trainers' memory: {of_four / 1e9:.2f} GB for four runs, {of_one / 1e9:.2f} GB for "
        f"one with its own: {of_four / of_one:.2f}x (target under 1.5x)\n"
        f"From submitting to the first step: {first:.1f} s (target 3 s), and {cold:.1f}"
        " s with a trainer of its own"
    )
    raise SystemExit(in_turn / together < 2.5 or of_four / of_one >= 1.5 or first > 3)


if __name__ == "__main__":
    main()
