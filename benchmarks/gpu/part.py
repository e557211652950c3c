"""Runs one part, in the process that `python -m benchmarks.gpu` starts for it."""

import argparse
import os
import pkgutil
from pathlib import Path

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.report import Report

_FUNCTIONS = {
    "machine": "machine:check_machine",
    "train": "training:check_training",
    "methods": "methods:check_methods",
    "families": "families:check_families",
    "sharing": "sharing:check_sharing",
    "shared": "shared_trainer:check_shared_trainer",
    "contract": "machine:check_contract",
    "memory": "steps:check_memory",
    "vllm": "training:check_vllm",
    "step-0.5b": "steps:time_small_step",
    "step-vllm": "steps:time_vllm_step",
    "update-8b": "update:time_update",
    "engine-8b": "sampling:time_engine",
    "step-8b": "steps:time_large_step",
}
# The others measure one card.
_ON_EVERY_GPU = ("machine", "train")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=_FUNCTIONS)
    for name in ("folder", "models", "rows"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--vllm")
    given = parser.parse_args()
    # So that torch and nvidia-smi mean the same card by a number.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if given.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # More only wait for each other at this size.
    elif given.part not in _ON_EVERY_GPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    report = Report(given.rows, given.part, given.rehearse)
    with report.attempt("The part"):
        run = pkgutil.resolve_name(f"benchmarks.gpu.{_FUNCTIONS[given.part]}")
        run(Bench(report, given.folder, given.models, given.rehearse, given.vllm))


main()
