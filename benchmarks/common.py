"""What the benchmarks share: the arithmetic config, and a command's time and memory."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from groupmesh import demo
from groupmesh.client import Client
from groupmesh.demo.sums import questions

MODEL = demo.MODEL
GROUPMESH = [sys.executable, "-m", "groupmesh"]


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gb: float
    output: str


def measure(command: list[str], log: Path) -> Measured:
    """Memory is summed over all processes, with each shared page counted once (PSS).

    Reading that walks every page and slows the command, so it is read only at each new high of
    the plain resident sizes.
    """
    started, peak, high = time.monotonic(), 0, 0
    output = log.with_suffix(".out")
    with log.open("w") as errors, output.open("w") as results:
        process = psutil.Popen(command, stdout=results, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error):
                members = [process, *process.children(recursive=True)]
                if (resident := sum(m.memory_info().rss for m in members)) > 1.01 * high:
                    high, peak = resident, max(peak, sum(m.memory_full_info().pss for m in members))
            with suppress(psutil.TimeoutExpired):
                process.wait(1)
    if process.wait():
        raise subprocess.SubprocessError(f"{command} failed:\n{log.read_text()[-3000:]}")
    return Measured(time.monotonic() - started, peak / 1e9, output.read_text())


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, help="a folder with train.jsonl and test.jsonl (default: small sums)"
    )


def arithmetic_config(folder: Path, data: Path | None) -> Path:
    """4 prompts, 8 samples, 24 tokens, LoRA of rank 16."""
    if data is None:
        demo.write_task(data := folder, questions())
    config = {
        "model": MODEL,
        "output_dir": "run",
        "data": {
            "train": str(data.resolve() / "train.jsonl"),
            "eval": str(data.resolve() / "test.jsonl"),
        },
        "rollout": {"prompts_per_step": 4, "group_size": 8, "response_length": 24},
        "reward": "math",
        "trainer": {"steps": 20, "learning_rate": 3e-4, "lora": {"rank": 16, "alpha": 32}},
    }
    path = folder / "config.yaml"
    path.write_text(json.dumps(config))
    return path


@contextmanager
def shared_mesh(folder: Path, *flags: str) -> Iterator[tuple[Client, psutil.Process]]:
    """Runs `groupmesh up`, and gives a member's client and the process."""
    command = [*GROUPMESH, "up", f"--folder={folder}", "--port=0", *flags]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        address = json.loads(process.stdout.readline())["address"]
        with Client(address, (folder / "tokens/default.member").read_text().strip()) as client:
            yield client, process
    finally:
        process.kill()
        process.communicate()
