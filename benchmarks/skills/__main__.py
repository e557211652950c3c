"""Held-out accuracy of each method, of a curriculum, and of an agent that recovers from faults."""

import argparse
import sys
from pathlib import Path

from benchmarks.common import MODEL
from benchmarks.skills import curriculum, parts, recovery, supervised_speed
from groupmesh.local.mesh import scratch_folder

# Each with its usual number of seeds.
_PARTS = {
    "warm-start": (parts.warm_start, 3),
    "distillation": (parts.distillation, 1),
    "ppo": (parts.ppo, 1),
    "corrections": (parts.corrections, 1),
    "curriculum": (curriculum.compare, 1),
    "recovery": (recovery.compare, 1),
    "sft-speed": (supervised_speed.compare, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(_PARTS), help=", ".join(_PARTS))
    parser.add_argument("--model", default=MODEL, help="a hub name, or a folder's whole path")
    parser.add_argument("--seeds", type=int, help="for each part")
    parser.add_argument("--output", type=Path, help="a folder in which to keep the runs")
    given, findings = parser.parse_args(), []
    if unknown := set(given.parts) - _PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    with scratch_folder() as scratch:
        for name in given.parts:
            (run, seeds), folder = _PARTS[name], (given.output or scratch).absolute() / name
            found = run(folder, given.model, range(given.seeds or seeds))
            findings += [(name, *finding) for finding in found]
    for name, text, held in findings:
        print(f"{name:13} {text}{'' if held else '  MISSED'}")
    sys.exit(not all(held for _, _, held in findings))


main()
