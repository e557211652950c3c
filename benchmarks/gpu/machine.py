"""What is installed, whether the basics work on this card, and the engines' contract tests."""

import os
import platform
import re
import subprocess
import sys
import tomllib
from importlib.metadata import distributions, version

import torch
from torch import distributed

from benchmarks.gpu import ROOT, ceilings
from benchmarks.gpu.bench import Bench, output_of
from benchmarks.gpu.wheels import UNUSED
from groupmesh.local.redis_server import find_server
from groupmesh.models.loading import pick_device
from groupmesh.process.hardware import cores, driver_version
from groupmesh_trainer.distributed.ranks import Ranks

_PACKAGES = ("torch", "transformers", "huggingface-hub", "peft", "grpcio", "protobuf", "pyarrow")


def check_machine(bench: Bench) -> None:
    report, device = bench.report, pick_device()
    with report.attempt("Packages"):
        _check_packages(bench)
    with report.attempt("Redis"):
        report.check("Redis", True, " ".join(output_of([find_server(), "--version"]).split()[:3]))
    with report.attempt("The card"):
        Ranks(device).join(None)  # It refuses a GPU that torch cannot use.
        described = f"{cores()} cores"
        if device.type == "cuda":
            card, count = torch.cuda.get_device_properties(device), torch.cuda.device_count()
            described += f", {count} x {card.name} with {card.total_memory / 1e9:.0f} GB"
            described += f", driver {driver_version()}, CUDA {torch.version.cuda}"
        flops, bandwidth = ceilings.matmul_flops(device), ceilings.bandwidth(device)
        figures = f"{described}: {flops / 1e12:.3g} TFLOP/s, {bandwidth / 1e12:.3g} TB/s"
        report.gpu_check("The card", device.type == "cuda", figures)
    with report.attempt("NCCL"):
        _check_collectives(bench, device)


def _check_packages(bench: Bench) -> None:
    """The wheels are installed without resolving, so they may be older than pyproject.toml."""
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.split(r"[^\w.-]", requirement)[0] for requirement in needed]
    if missing := [
        name for name in names if name not in UNUSED and not any(distributions(name=name))
    ]:
        raise LookupError(f"{', '.join(missing)}: not installed. Run `make gpu-wheels` again")
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    bench.report.check("Packages", True, f"Python {platform.python_version()}, {packages}")


def _check_collectives(bench: Bench, device: torch.device) -> None:
    """FSDP leaves out its collectives on a single rank, so with one card only this starts NCCL."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    Ranks(device).join(distributed.HashStore(), even_alone=True)
    backend = distributed.get_backend_config()
    values = [torch.arange(4.0, device=where) for where in (device, "cpu")]
    for tensor in values:
        distributed.all_reduce(tensor)
    is_right = all(tensor.tolist() == [0, 1, 2, 3] for tensor in values)
    distributed.destroy_process_group()
    bench.report.gpu_check("NCCL", is_right and "nccl" in backend, f"all-reduce on {backend}")


def check_contract(bench: Bench) -> None:
    """Compares each engine process with transformers on the CPU. The tests' conftest is left out,
    because it needs the packages for video."""
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
    # The machine's own plug-ins may not load beside the wheels' pytest.
    command += ["--disable-plugin-autoload", "-p", "pytest_asyncio.plugin", "-p", "pytest_timeout"]
    command += [f"--basetemp={bench.folder}/tests", "tests/services/engine/test_contract.py"]
    engines = {"GROUPMESH_TEST_VLLM": bench.vllm} if bench.vllm else {}
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | engines)
    print(printed := result.stdout + result.stderr)
    if result.returncode:
        bench.report.fail("The engines' contract", printed)
    else:
        bench.report.check("The engines' contract", True, result.stdout.splitlines()[-1])
