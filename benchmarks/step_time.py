"""Seconds per step and peak memory on the arithmetic task, beside TRL's GRPOTrainer."""

import argparse
import json
import sys
from statistics import fmean

from benchmarks.common import GROUPMESH, add_data_argument, arithmetic_config, measure
from groupmesh.local.mesh import scratch_folder
from groupmesh.runs.records import read_record

TARGET_SPEEDUP, TARGET_GB = 3, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_argument(parser)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    with scratch_folder() as folder:
        run = [str(arithmetic_config(folder, arguments.data)), f"trainer.steps={arguments.steps}"]
        ours = measure([*GROUPMESH, "train", *run], folder / "ours.log")
        our_steps = list(read_record(folder / "run/metrics.jsonl"))
        peer = measure([sys.executable, "-m", "benchmarks.trl_peer", *run], folder / "trl.log")
        peer_steps = json.loads(peer.output.splitlines()[-1])

    def mean(steps: list[dict], key: str) -> float:
        return fmean(step[key] for step in steps)

    for name, steps, whole in (("groupmesh", our_steps, ours), ("TRL", peer_steps, peer)):
        print(
            f"{name:10} {mean(steps, 'seconds'):6.2f} s a step, "
            f"{mean(steps, 'sampled_tokens'):4.0f} tokens a step, "
            f"{whole.peak_gb:.2f} GB at the peak, {whole.seconds:.0f} s in all"
        )
    stages = ("wait_seconds", "update_seconds", "publish_seconds")
    print("our step:", ", ".join(f"{key} {mean(our_steps, key):.2f}" for key in stages))
    speedup = mean(peer_steps, "seconds") / mean(our_steps, "seconds")
    print(f"{speedup:.1f} times faster (target: {TARGET_SPEEDUP}, in at most {TARGET_GB} GB)")
    sys.exit(speedup < TARGET_SPEEDUP or ours.peak_gb > TARGET_GB)


if __name__ == "__main__":
    main()
