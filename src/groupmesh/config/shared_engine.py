"""The config of an engine that serves no one run, and so has no data or directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from groupmesh.config.algorithm import Algorithm
from groupmesh.config.engine import EngineSettings
from groupmesh.config.loading import apply_override, validate
from groupmesh.config.schema import Config, Teacher
from groupmesh.errors import UserError


def engine_config(overrides: Sequence[str]) -> Config:
    """Builds the config, with room for what teams may ask, since vLLM sizes itself at startup."""
    settings: dict[str, Any] = {
        "output_dir": "unused",
        "data": {"train": "unused"},
        "rollout": {"prompt_length": 4096, "response_length": 4096},
        "trainer": {"lora": {"rank": 64}},
    }
    for override in overrides:
        apply_override(settings, override)
    config = validate(Config, settings, "the engine's settings", Path.cwd())
    if config.model_revision:
        raise UserError(
            "model_revision: teams' trainers would not know of it. Download that revision, and "
            "give its folder as `model`"
        )
    engine = config.engine
    is_sized = any(given.replace("_", "-").startswith("--max-loras") for given in engine.arguments)
    if engine.kind in ("auto", "vllm") and not engine.urls and not is_sized:
        engine.arguments = ["--max-loras=16", "--max-cpu-loras=64", *engine.arguments]
    return config


def is_shared_engine(config: Config) -> bool:
    return Path(config.output_dir).name == "unused" and config.data.train == [config.output_dir]


def teacher_config(config: Config, model: str, engines: int) -> Config:
    """Returns the config of the engine that serves `model`, as one of this many `engines`."""
    engine, rollout = config.engine, config.rollout
    if engine.urls or ":" in engine.kind:  # Those serve only the run's own model.
        engine = EngineSettings(share_gpu=engine.share_gpu)
    changes = {
        "model": model,
        "model_revision": None,
        "engine": engine.model_copy(update={"replicas": engines}),
        "teacher": Teacher(model=model),
        "algorithm": Algorithm(),
        "trainer": config.trainer.model_copy(update={"lora": None}),
        "rollout": rollout.model_copy(update={"group_size": max(rollout.group_size, 2)}),
    }
    return config.model_copy(update=changes)
