"""`groupmesh check`, and the same check at the start of `train`. No weights are loaded."""

import heapq
import itertools
import logging
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from groupmesh.agents.demonstrations import Demonstrations, length_of
from groupmesh.config import Config
from groupmesh.data.rows import Row, to_prompt
from groupmesh.data.snapshot import read_snapshot
from groupmesh.errors import UserError
from groupmesh.local.mesh import scratch_folder
from groupmesh.local.preflight import check_quantization, check_trainable, pin_model
from groupmesh.memory.estimate import Prompts
from groupmesh.memory.machine import Machine, this_host, this_machine
from groupmesh.memory.plan import Planner
from groupmesh.memory.shape import shape_of
from groupmesh.models.chat import ChatFormat, keep_torch_out
from groupmesh.models.parallelism import check_parallelism
from groupmesh.models.teacher import check_teacher, locate_teacher
from groupmesh.process.hardware import engine_kind, shares_gpu, teachers_of
from groupmesh.protocol.trajectories import sampled_tokens
from groupmesh.runs.copying import copy_rows
from groupmesh.vision.catalogue import family_of

log = logging.getLogger(__name__)
_SAMPLED_ROWS, _SEARCHED_ROWS = 32, 20_000
# `train` refuses only what would not fit with responses this short, and an estimate this wrong.
_SHORT_RESPONSE, _MARGIN = 256, 0.8


def check(config: Config, gpus: int | None, gpu_gb: float | None) -> dict[str, Any]:
    check_trainable(config)
    machine = _machine(gpus, gpu_gb)
    keep_torch_out()
    folder = pin_model(config)
    with scratch_folder() as scratch:
        copy_rows(config.data.train, config, scratch / "rows.jsonl", scratch / "media")
        has_tokenizer = any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
        chat = ChatFormat.of(folder, config) if has_tokenizer else None
        if chat and config.teacher:
            check_teacher(chat, config.teacher.model)
        planner = _planner(config, machine, folder, scratch / "rows.jsonl", chat)
    settled = planner.varied(config, [])
    estimate, remedy = planner.estimate(settled), []
    log.info("%s", _summary(planner, settled))
    if not (fits := estimate.peak <= machine.capacity):
        log.warning("%s", _shortage(planner, estimate.peak, remedy := planner.remedy(config)))
    kind = engine_kind(config.engine, machine.gpus)
    return {
        "parameters": planner.shape.parameters,
        "device": machine.device,
        "dtype": machine.dtype(config.dtype),
        "engine": kind,
        "fast_path": planner.shape.is_tuned and kind in ("builtin", "vllm"),
        "expert_parameters": planner.shape.experts,
        "share_gpu": shares_gpu(settled, machine.gpus),
        "memory_gb": round(estimate.peak / 1e9, 2),
        "trainer_gb": round(estimate.trainer / 1e9, 2),
        "engine_gb": round(estimate.engine / 1e9, 2),
        "capacity_gb": round(machine.capacity / 1e9, 2),
        "fits": fits,
        "advice": remedy,
    }


def settle_and_announce(config: Config, machine: Machine, rows: Path, chat: ChatFormat) -> None:
    """Sizes the config for this machine and says what the run will use, or refuses it."""
    planner = _planner(config, machine, pin_model(config), rows, chat)
    if (peak := planner.estimate(planner.varied(config, [])).peak) > machine.capacity:
        shortage = _shortage(planner, peak, planner.remedy(config))
        short = config.model_copy(deep=True)
        short.rollout.response_length = min(config.rollout.response_length, _SHORT_RESPONSE)
        planner.settle(short)
        if _MARGIN * planner.estimate(short).peak > machine.capacity:
            raise UserError(shortage)
        log.warning("%s. It is tried all the same, since responses may be shorter", shortage)
    planner.settle(config)
    log.info("%s", _summary(planner, config))


def _machine(gpus: int | None, gpu_gb: float | None) -> Machine:
    """A card that is given by its size is taken to have bfloat16."""
    if gpus == 0:
        if gpu_gb:
            raise UserError("--gpu-gb: would be ignored, because --gpus is 0")
        return this_host()
    if gpu_gb:
        return Machine(gpus or 1, f"GPU of {gpu_gb:g} GB", int(gpu_gb * 1e9), has_bfloat16=True)
    machine = this_machine()
    if gpus and not machine.gpus:
        raise UserError("--gpus: needs --gpu-gb, because this machine has no GPU to go by")
    return replace(machine, gpus=gpus or machine.gpus)


def _planner(
    config: Config, machine: Machine, folder: Path, rows: Path, chat: ChatFormat | None
) -> Planner:
    if machine.gpus and config.trainer.processes > machine.gpus:
        raise UserError(
            f"trainer.processes: each of the {config.trainer.processes} needs a GPU of its own, "
            f"and there are {machine.gpus}"
        )
    if 0 < machine.gpus < (size := config.engine.tensor_parallel):
        raise UserError(f"engine.tensor_parallel: is {size}, and there are {machine.gpus} GPUs")
    check_quantization(config, folder, engine_kind(config.engine, machine.gpus))
    if config.trainer.tensor_parallel > 1 or config.trainer.expert_parallel > 1:
        from transformers import AutoConfig

        sizes = config.trainer.tensor_parallel, config.trainer.expert_parallel
        multimodal = family_of(folder, config.vision.family) is not None
        check_parallelism(AutoConfig.from_pretrained(folder), *sizes, multimodal)
    limit = config.rollout.prompt_length
    prompts = Prompts(limit, limit)
    # What tools, agents and images add to a prompt is known only once they have loaded.
    if chat and config.algorithm.is_supervised:
        prompts = _measured_targets(rows, Demonstrations(chat, config.tool_calls)) or prompts
    elif chat and config.rollout.agent == "single_turn":
        prompts = _measured(rows, chat, limit) or prompts
    teachers = [shape_of(locate_teacher(name, weights=False)) for name in teachers_of(config)]
    return Planner(shape_of(folder, config.vision.family), machine, prompts, *teachers)


def _telling_rows(snapshot: Path) -> tuple[list[Row], list[Row]]:
    """Returns evenly spaced rows, and those with the most text."""

    def size(row: Row) -> int:
        return sum(len(m["content"]) for m in (*row["messages"], *row.get("target", ())))

    rows = list(itertools.islice(read_snapshot(snapshot), _SEARCHED_ROWS))
    return rows[:: 1 + len(rows) // _SAMPLED_ROWS], heapq.nlargest(4, rows, size)


def _measured_targets(snapshot: Path, demonstrations: Demonstrations) -> Prompts | None:
    try:
        spaced, wordy = (
            [demonstrations.of(to_prompt(row)) for row in rows] for rows in _telling_rows(snapshot)
        )
    except UserError:
        return None
    target = round(fmean(map(sampled_tokens, spaced)))
    mean, longest = round(fmean(map(length_of, spaced))), max(map(length_of, spaced + wordy))
    return Prompts(max(mean - target, 1), max(longest - target, 1), target)


def _measured(snapshot: Path, chat: ChatFormat, limit: int) -> Prompts | None:
    """Measures some rows' prompts, or returns None if any has an image."""

    def lengths(sample: list[Row]) -> list[int]:
        return [min(len(chat.encode(row["messages"])), limit) for row in sample]

    try:
        spaced, wordy = map(lengths, _telling_rows(snapshot))
        return Prompts(round(fmean(spaced)), max(spaced + wordy))
    except UserError:
        return None


def _summary(planner: Planner, config: Config) -> str:
    machine, engine = planner.machine, config.engine
    kind = engine_kind(engine, machine.gpus)
    sampler = {"builtin": "the built-in engine", "vllm": "vLLM"}.get(kind, kind)
    if machine.gpus and kind == "builtin":
        sampler += f" ({engine.max_requests} requests, {engine.cache_mb / 1024:.1f} GiB of KV cache"
        sampler += "; vLLM is not installed)" if engine.kind == "auto" else ")"
    if machine.gpus and shares_gpu(config, machine.gpus):
        sampler += ", which takes turns on its GPU with the trainer"
    sampler = sampler if config.needs_engine else "none, since nothing is sampled"
    device = f"{machine.gpus} x {machine.name}" if machine.gpus else machine.name
    path = "the tuned (fast) path" if planner.shape.is_tuned else "transformers' own (slow) path"
    if planner.shape.experts and config.trainer.lora:
        share = planner.shape.experts / planner.shape.parameters
        path += f". LoRA leaves the experts as they are, which are {share:.0%} of the weights"
    return (
        f"Device: {device} ({machine.device}), in {machine.dtype(config.dtype)}. "
        f"Engine: {sampler}. Path: {path}. Memory: about "
        f"{planner.estimate(config).peak / 1e9:.1f} of {machine.capacity / 1e9:.1f} GB"
    )


def _shortage(planner: Planner, peak: float, remedy: list[str]) -> str:
    machine = planner.machine
    problem = (
        f"the run does not fit: it needs about {peak / 1e9:.1f} GB of "
        f"{'a GPU' if machine.gpus else 'memory'}, and there are {machine.capacity / 1e9:.1f}"
    )
    if remedy:
        return f"{problem}. It would fit with {' '.join(remedy)}"
    return (
        f"{problem}. Not even trainer.lora, trainer.gradient_checkpointing and a low "
        "trainer.micro_batch_tokens together would make it. Take a smaller `model`, or a machine "
        "with more memory: `groupmesh check CONFIG --gpus N --gpu-gb G` asks about one"
    )
