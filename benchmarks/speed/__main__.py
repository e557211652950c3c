"""Runs each part, and prints each median beside its target. It exits 1 if one is missed."""

import argparse
import json
import pkgutil
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.common import add_data_argument
from groupmesh.local.mesh import scratch_folder

_PARTS = (
    "arithmetic",
    "float32",
    "gsm8k",
    "update",
    "sharing",
    "staleness",
    "node_loss",
    "engines",
)
# Its fastest setting in float32, and within 4% of that in bfloat16.
_TRL = {"per_device_train_batch_size": 8, "cache_implementation": "static"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(_PARTS), help=", ".join(_PARTS))
    add_data_argument(parser)
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl (default: the hub's)")
    parser.add_argument("--llama", type=Path, default=Path(".venv-llama/bin/llama-batched-bench"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--trl", type=json.loads, default=_TRL, help="GRPOConfig's options, as JSON"
    )
    parser.add_argument("--steps", type=int, default=10, help="of the arithmetic task")
    parser.add_argument("--gsm8k-steps", type=int, default=1)
    parser.add_argument("--plot", type=Path, default=Path("runs/accuracy.png"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(_PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    repeats = defaultdict(list)
    for part in arguments.parts * arguments.repeats:
        with scratch_folder() as folder:
            measure = pkgutil.resolve_name(f"benchmarks.speed.{part}:measure")
            for result in measure(folder, arguments):
                print(result, file=sys.stderr, flush=True)
                repeats[result.work].append(result)
    results = [sorted(each, key=lambda r: r.value)[len(each) // 2] for each in repeats.values()]
    print(*results, sep="\n")
    sys.exit(not all(result.met for result in results))


if __name__ == "__main__":
    main()
