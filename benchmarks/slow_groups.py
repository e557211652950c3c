"""Whether `rollout.take: first_done` costs accuracy, on the arithmetic task with slow prompts."""

import argparse
import json
import math
import sys
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.common import GROUPMESH, add_data_argument, arithmetic_config, measure
from groupmesh.local.mesh import scratch_folder
from groupmesh.runs.records import read_record

# One prompt in six is slow. With one of its 8 episodes, that makes 2% of all episodes.
AGENT = """
import asyncio, zlib
from groupmesh.agents import AgentLoop, register

seen = set()

@register("uneven")
class Uneven(AgentLoop):
    async def run(self, episode):
        prompt = episode.messages[-1]["content"]
        is_slow = zlib.crc32(prompt.encode()) % 6 == 0 and prompt not in seen
        seen.add(prompt)
        await asyncio.sleep(14 * is_slow)
        await episode.chat()
"""


def accuracy(config: Path, take: str, seed: int) -> float:
    run = config.with_name(f"{take}{seed}")
    keys = [str(config), f"seed={seed}", f"output_dir={run}"]
    own = ["rollout.max_staleness=1", f"rollout.take={take}"]
    if take == "first_done":  # In order, a delay changes nothing that is trained.
        own += ["rollout.agents=agent.py", "rollout.agent=uneven"]
    measure([*GROUPMESH, "train", *keys, *own], log := config.with_name("log"))
    slots = [line["slot"] for line in read_record(run / "ledger.jsonl")]
    assert sorted(slots) == list(range(len(slots))), "a prompt was dropped or trained twice"
    steps = list(read_record(run / "metrics.jsonl"))
    result: float = json.loads(measure([*GROUPMESH, "eval", *keys], log).output)["accuracy"]
    print(
        f"{take}, seed {seed}: {result:.1%}, staleness "
        f"{fmean(step['staleness_mean'] for step in steps):.2f} and at most "
        f"{max(step['staleness_max'] for step in steps)}",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_argument(parser)
    parser.add_argument("--seeds", type=int, default=5, help="at least 2")
    arguments = parser.parse_args()
    with scratch_folder() as folder:
        config = arithmetic_config(folder, arguments.data)
        (folder / "agent.py").write_text(AGENT)
        gains = [
            accuracy(config, "first_done", seed) - accuracy(config, "in_order", seed)
            for seed in range(arguments.seeds)
        ]
    error = stdev(gains) / math.sqrt(len(gains))
    print(f"first_done gains {fmean(gains):+.1%}, with a standard error of {error:.1%}")
    sys.exit(fmean(gains) < -2 * error)


if __name__ == "__main__":
    main()
