"""Seeded schedules of faults against real processes. Then one without the lease check, to fail."""

import argparse
import os
import random
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from tests.chaos import on_a_mesh
from tests.chaos.faults import FAULTS, run_schedule
from tests.support.builders import ROOT
from tests.support.models import make_model

PARTS, SCHEDULES_IN_A_PART, FAULTS_IN_A_SCHEDULE = 10, 5, 20


def kinds(teacher):
    """Returns each kind of run: its settings, and the faults that it can suffer."""
    sampling = ("gateway", "engine", "reward")
    distill = {
        "algorithm__preset": "distill",
        "teacher": {"model": str(teacher), "add_reward": False},
    }
    return {
        "grpo": ({}, FAULTS),
        "first_done": ({"rollout__take": "first_done"}, FAULTS),
        "sft": ({"algorithm__preset": "sft"}, [f for f in FAULTS if f[1] not in sampling]),
        "distill": (distill, [*(f for f in FAULTS if f[1] != "reward"), ("kill", "teacher")]),
        "mesh": ({"kind": on_a_mesh.MeshVictim}, on_a_mesh.FAULTS),
    }


def without_the_lease_check(folder, model):
    services = shutil.copytree(ROOT / "services", folder / "services")
    prelude = services / "groupmesh_services/coordinator/scripts/prelude.lua"
    check = "local function holds(stage, slot, token)\n"
    assert check in prelude.read_text()
    prelude.write_text(prelude.read_text().replace(check, f"{check}  do return true end\n"))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(services), os.environ.get("PYTHONPATH", "")])
    try:
        run_schedule(folder / "mutant", model, random.Random(0), [("pause", "agent_loop")] * 4)
    except AssertionError as error:
        assert "accepted group was replaced" in str(error), error
        return str(error)
    raise SystemExit("the suite passed without the lease check")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", type=int, help=f"from 1 to {PARTS}. Default: all")
    parser.add_argument("--seed", type=int, help="only this schedule, as a failure names it")
    arguments = parser.parse_args()
    # Kept if a schedule fails, for its logs.
    folder = Path(tempfile.mkdtemp(prefix="groupmesh-chaos-"))
    model, times = make_model(folder / "model"), defaultdict(list)
    known = list(kinds(make_model(folder / "teacher", "qwen3")).items())
    parts = arguments.parts or range(1, PARTS + 1)
    seeds = [(part - 1) * SCHEDULES_IN_A_PART + n for part in parts for n in range(len(known))]
    for seed in seeds if arguments.seed is None else [arguments.seed]:
        chance, (name, (method, faults)) = random.Random(seed), known[seed % len(known)]
        schedule = chance.sample(faults, FAULTS_IN_A_SCHEDULE)
        print(f"seed {seed}, {name}: {len(schedule)} faults, in {folder / str(seed)}", flush=True)
        recoveries, steps = run_schedule(folder / str(seed), model, chance, schedule, **method)
        print(f"  {steps} steps, each slot and step once, no accepted group lost", flush=True)
        shutil.rmtree(folder / str(seed))
        for how, role, seconds in recoveries:
            times[f"{how} {role}"].append(seconds)
    print("seconds from a fault's start until three more steps were trained:")
    for name, seconds in sorted(times.items()):
        print(
            f"  {name:24} {len(seconds)} times, median {median(seconds):4.1f}, "
            f"longest {max(seconds):4.1f}"
        )
    print(f"{sum(map(len, times.values()))} faults survived", flush=True)
    if 1 in parts and arguments.seed is None:
        print(f"Without the lease check: {without_the_lease_check(folder, model)}")
    shutil.rmtree(folder)


main()
