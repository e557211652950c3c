"""Seeded schedules of faults against real processes. Then one without the lease check, to fail."""

import argparse
import os
import random
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from tests.chaos.faults import FAULTS, run_schedule
from tests.support.builders import ROOT
from tests.support.models import make_model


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
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # Kept if a schedule fails, for its logs.
    folder = Path(tempfile.mkdtemp(prefix="groupmesh-chaos-"))
    model, times, left, seed = (
        make_model(folder / "model"),
        defaultdict(list),
        arguments.faults,
        arguments.seed,
    )
    while left:
        chance = random.Random(seed)
        schedule = chance.sample(FAULTS, min(left, len(FAULTS)))
        print(f"seed {seed}: {len(schedule)} faults, in {folder / str(seed)}", flush=True)
        recoveries, steps = run_schedule(folder / str(seed), model, chance, schedule)
        print(
            f"seed {seed}: {steps} steps, each slot and step once, no accepted group lost",
            flush=True,
        )
        for how, role, seconds in recoveries:
            times[f"{how} {role}"].append(seconds)
        left, seed = left - len(schedule), seed + 1
    verdict = without_the_lease_check(folder, model)
    shutil.rmtree(folder)
    print("seconds from a fault's start until three more steps were trained:")
    for name, seconds in sorted(times.items()):
        print(
            f"  {name:24} {len(seconds)} times, median {median(seconds):4.1f}, "
            f"longest {max(seconds):4.1f}"
        )
    print(f"{arguments.faults} faults survived. Without the lease check: {verdict}")


main()
