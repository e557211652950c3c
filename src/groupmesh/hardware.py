"""What this machine has, found without importing torch."""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache

from groupmesh.config import Config
from groupmesh.config.engine import Engine


@cache
def gpu_ids() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them."""
    try:
        listed = subprocess.check_output(
            ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], text=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(listed.split()))
    return [name for name in visible.split(",") if name and name != "-1"]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def find_program(name: str) -> str | None:
    return shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)


def engine_kind(settings: Engine) -> str:
    if settings.kind != "auto":
        return settings.kind
    return "vllm" if find_program(settings.command) and gpu_ids() else "builtin"


def engine_count(settings: Engine) -> int:
    return 0 if settings.kind == "openai" else len(settings.urls) or settings.replicas


def shares_gpu(config: Config) -> bool:
    """Engines take the first GPUs and ranks the last, so they meet only if there are too few."""
    settings = config.engine
    if settings.share_gpu is not None:
        return settings.share_gpu
    crowded = 0 < len(gpu_ids()) < settings.replicas + config.trainer.processes
    return (
        crowded
        and engine_kind(settings) == "vllm"
        and not settings.urls
        and not config.rollout.max_staleness
    )


def return_freed_memory() -> None:
    """glibc keeps it for reuse otherwise."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
