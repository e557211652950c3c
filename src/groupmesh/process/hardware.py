"""What this machine has, found without importing torch."""

import ctypes
import logging
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from groupmesh.config import Config
from groupmesh.config.engine import EngineSettings
from groupmesh.errors import UserError

log = logging.getLogger(__name__)
# In a container, under each version of cgroups.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def gpu_ids() -> list[str]:
    """Returns the visible GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    try:
        listed = subprocess.check_output(
            ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], text=True
        )
    except subprocess.CalledProcessError as error:
        log.warning("no GPU is used, because nvidia-smi says: %s", " ".join(error.output.split()))
        return []
    except OSError:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(listed.split()))
    return [name for name in visible.split(",") if name and name != "-1"]


def driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    printed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return printed.strip().partition("\n")[0] or "of an unknown version"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


@cache
def cpu_has_bfloat16() -> bool:
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def _count(gpus: int | None) -> int:
    """Returns `gpus`, which asks about a machine with so many, or else this machine's count."""
    return len(gpu_ids()) if gpus is None else gpus


def find_program(name: str) -> str | None:
    return shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)


def engine_kind(settings: EngineSettings, gpus: int | None = None) -> str:
    if settings.kind != "auto":
        return settings.kind
    if settings.tensor_parallel > 1:
        return "vllm"
    return "vllm" if find_program(settings.command) and _count(gpus) else "builtin"


def engine_count(settings: EngineSettings) -> int:
    return 0 if settings.kind == "openai" else len(settings.urls) or settings.replicas


def teachers_of(config: Config) -> list[str]:
    """Returns the models that `train` serves beside the run's own, with an engine for each."""
    return [config.teacher.model] if config.teacher and config.teacher.model != config.model else []


def engine_gpus(config: Config) -> int:
    """Returns how many GPUs the engines would have, if none shared one."""
    return (config.engine.replicas + len(teachers_of(config))) * config.engine.tensor_parallel


def gpus_of_engine(settings: EngineSettings, index: int) -> list[str]:
    gpus, size = gpu_ids(), settings.tensor_parallel
    if 0 < len(gpus) < size:
        raise UserError(f"engine.tensor_parallel: is {size}, and there are {len(gpus)} GPUs")
    return [gpus[(index * size + n) % len(gpus)] for n in range(size if gpus else 0)]


def gpus_are_crowded(config: Config, gpus: int | None = None) -> bool:
    """Returns whether engines, which take the first GPUs, overlap ranks, which take the last."""
    ranks = config.trainer.processes * config.trainer.max_nodes
    return config.needs_engine and 0 < _count(gpus) < engine_gpus(config) + ranks


def team_gpus(settings: EngineSettings, index: int, teachers: int = 0) -> list[str]:
    """Returns the GPUs that engines leave free, or else all, rotated so that teams start apart."""
    taken = (teachers + (0 if settings.urls else settings.replicas)) * settings.tensor_parallel
    gpus = (gpu_ids()[taken:] or gpu_ids())[::-1]
    return [gpus[(index + n) % len(gpus)] for n in range(len(gpus))]


def vllm_meets_ranks(config: Config, gpus: int | None = None) -> bool:
    own_vllm = engine_kind(config.engine, gpus) == "vllm" and not config.engine.urls
    return own_vllm and gpus_are_crowded(config, gpus)


def shares_gpu(config: Config, gpus: int | None = None) -> bool:
    """Returns whether the engines and the trainer take turns on a GPU, each vacating it."""
    if config.engine.share_gpu is not None:
        return config.engine.share_gpu and config.needs_engine
    return vllm_meets_ranks(config, gpus) and not config.rollout.max_staleness


def return_freed_memory() -> None:
    """Hands freed memory back to the system, since glibc would keep it for reuse."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
