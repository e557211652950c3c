"""The server's CPU time for a refresh of the page, on a live run of 20,000 steps."""

import json
import random
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import psutil

from benchmarks.common import GROUPMESH
from groupmesh.runs.directory import RunDescription, RunDirectory
from groupmesh.runs.episodes import step_file
from tests.support.builders import make_config

STEPS, REFRESHES = 20_000, 20
DRAWN = (
    "reward_mean length_mean cut_off_share entropy grad_norm logprob_gap seconds reward/a reward/b"
)
KEYS = [*DRAWN.split(), *(f"other_{n}" for n in range(45))]
KEYS += [f"source/{name}/reward_mean" for name in "abcd"]


def line(step: int) -> str:
    return json.dumps({"step": step} | {key: random.random() / 100 for key in KEYS}) + "\n"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (run := RunDirectory(Path(scratch, "run"))).episodes.mkdir(parents=True)
        run.write(RunDescription(make_config(trainer__steps=2 * STEPS), ""))
        run.metrics.write_text("".join(map(line, range(1, STEPS + 1))))
        for step in range(1, STEPS + 1):
            step_file(run.episodes, step).touch()
        server = psutil.Popen([*GROUPMESH, "ui", scratch], stdout=subprocess.PIPE, text=True)

        def refresh(step: int) -> float:
            with run.metrics.open("a") as file:
                file.write(line(step))
            before = sum(server.cpu_times()[:2])
            for path in ("runs", "live?run=run", "run?run=run"):
                answer = json.load(urllib.request.urlopen(address + path))
            assert answer["step"] == step
            return float(sum(server.cpu_times()[:2]) - before)

        try:
            address = server.stdout.readline().strip()
            first, *later = (refresh(STEPS + n) for n in range(1, REFRESHES + 2))
        finally:
            server.kill()
    each = sum(later) / len(later)
    print(
        f"A refresh takes {each:.3f} s of CPU (target 0.1 s). Reading it whole takes {first:.2f} s"
    )
    raise SystemExit(each >= 0.1)


if __name__ == "__main__":
    main()
