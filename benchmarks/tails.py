"""Long tails: a few slow episodes under each `rollout.take`, and a few slow async rewards."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean, median

from tests.support.commands import Project
from tests.support.models import make_model

# One episode in fifty takes twenty times as long.
AGENT = """
import asyncio, random
from groupmesh.agents import AgentLoop, register

chance = random.Random(0)

@register("uneven")
class Uneven(AgentLoop):
    async def run(self, episode):
        await asyncio.sleep({seconds} * (20 if chance.random() < 0.02 else 1))
        await episode.chat()
"""
REWARD = """
import asyncio, itertools
calls = itertools.count()

async def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    await asyncio.sleep(20 * (next(calls) % 48 == 24))
    return sum(c.islower() for c in solution_str) / 12
"""


def slow_episodes(folder: Path, model: Path, take: str, steps: int, seed: int) -> tuple[float, ...]:
    """Returns the steps an hour, the mean and the highest staleness, and the last rewards."""
    rollout = {"agents": "agent.py", "agent": "uneven", "group_size": 8, "max_staleness": 1}
    project = Project(
        folder,
        model,
        rollout=rollout,
        rollout__take=take,
        rollout__response_length=12,
        trainer__steps=steps,
        seed=seed,
    )
    (folder / "agent.py").write_text(AGENT.format(seconds=0.2))
    project.train()
    project.assert_accounted(steps)
    lines = project.lines("metrics")[1:]
    return (
        3600 / fmean(line["seconds"] for line in lines),
        fmean(line["staleness_mean"] for line in lines),
        max(line["staleness_max"] for line in lines),
        fmean(line["reward_mean"] for line in lines[-10:]),
    )


def slow_rewards(folder: Path, model: Path) -> float:
    """Returns the seconds of 12 steps of 32 episodes, of which 8 are scored in 20 seconds."""
    rollout = {"group_size": 8, "max_staleness": 2, "response_length": 12}
    project = Project(folder, model, rollout=rollout, trainer__steps=12)
    (folder / "reward.py").write_text(REWARD)
    project.train("rollout.take=first_done")
    return sum(line["seconds"] for line in project.lines("metrics"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, repeats, rates = make_model(Path(scratch, "model")), range(arguments.repeats), []
        for take in ("in_order", "first_done"):
            runs = [
                slow_episodes(Path(scratch, f"{take}{n}"), model, take, arguments.steps, n)
                for n in repeats
            ]
            rate, mean, highest, reward = map(median, zip(*runs, strict=True))
            rates.append(rate)
            print(
                f"{take}: {rate:.0f} steps an hour, staleness {mean:.2f} and at most {highest:g}, "
                f"reward {reward:.2f}",
                flush=True,
            )
        print(f"first_done is {rates[1] / rates[0]:.2f}x as fast (target 2x)", flush=True)
        seconds = median(slow_rewards(Path(scratch, f"rewards{n}"), model) for n in repeats)
        print(f"8 of 384 async rewards sleep for 20 s: {seconds:.0f} s (target 45 s)")
    raise SystemExit(rates[1] < 2 * rates[0] or seconds > 45)


if __name__ == "__main__":
    main()
