"""Runs the real `groupmesh` command on a tiny project."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from tests.support.builders import read_lines, settings, write_lines

GROUPMESH = [sys.executable, "-m", "groupmesh"]
# A random model can learn this in a few steps.
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return sum(c.isascii() and c.islower() for c in solution_str) / 12
"""


def groupmesh(*arguments, code=0, **options):
    command = [*GROUPMESH, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == code, result.stderr
    return result


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Project:
    def __init__(self, folder, model, **dotted):
        folder.mkdir(exist_ok=True)
        self.folder, self.run, self.config = folder, folder / "run", folder / "config.yaml"
        rows = [
            {"prompt": f"Say {n}", "answer": str(n), "data_source": ("even", "odd")[n % 2]}
            for n in range(12)
        ]
        write_lines(folder / "train.jsonl", rows)
        (folder / "reward.py").write_text(REWARD)
        defaults = {
            "reward": "reward.py",
            "scoring__workers": 1,
            "data__eval": "train.jsonl",
            "trainer__steps": 3,
            "trainer__learning_rate": 0.02,
        }
        self.config.write_text(json.dumps(settings(model, **defaults | dotted)))

    def train(self, *overrides, code=0, **options):
        return groupmesh("train", self.config, *overrides, code=code, **options)

    def start(self, *overrides):
        with (self.folder / "stderr.txt").open("w") as errors:
            command = [*GROUPMESH, "train", self.config, *overrides]
            return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)

    def wait_for_step(self, process, step):
        def reached():
            assert process.poll() is None, self.stderr
            path = self.run / "metrics.jsonl"
            return path.exists() and path.read_text().count("\n") >= step

        wait_for(reached)
        return psutil.Process(process.pid).children(recursive=True)

    @property
    def stderr(self):
        return (self.folder / "stderr.txt").read_text()

    def lines(self, name):
        return read_lines(self.run / f"{name}.jsonl")

    def assert_accounted(self, steps, prompts=4):
        assert [line["step"] for line in self.lines("metrics")] == list(range(1, steps + 1))
        slots = [(line["slot"], line["step"]) for line in self.lines("ledger")]
        assert [step for _, step in slots] == [n // prompts + 1 for n in range(steps * prompts)]
        rollout = json.loads((self.run / "run.json").read_text())["config"]["rollout"]
        if rollout.get("take") == "first_done":
            slots.sort()
        assert [slot for slot, _ in slots] == list(range(steps * prompts))
