"""Chooses the held-out prompts, and names the curves that measuring them belongs to."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from groupmesh.config import Config
from groupmesh.data.rows import to_prompt
from groupmesh.data.snapshot import read_snapshot
from groupmesh.runs.resume import settings_of
from groupmesh.v1.types_pb2 import Prompt

_EPISODE_KEYS = (
    "agent",
    "agents",
    "response_length",
    "turn_length",
    "max_turns",
    "episode_seconds",
)
_SECTIONS = ("model", "chat_template", "reward", "tools", "tool_calls", "plan_execute", "vision")


@dataclass(frozen=True)
class HeldOut:
    prompt: Prompt
    #: Stands for the row's content, wherever it is in its file.
    key: str
    #: Seeds its samples. It counts within a named set, so that adding one changes no other.
    position: int


def held_out(rows: Path, limit: int | None) -> Iterator[HeldOut]:
    counts: Counter[str] = Counter()
    for row in read_snapshot(rows):
        if (position := counts[name := f"set {row.get('set', '')}"]) != limit:
            counts[name] += 1
            content = _digest({key: value for key, value in row.items() if key != "id"})
            counts[content] += 1
            yield HeldOut(to_prompt(row), f"{content}-{counts[content]}", position)


def temperature_of(config: Config) -> float:
    if config.eval.temperature is not None:
        return config.eval.temperature
    return config.rollout.temperature if config.eval.samples > 1 else 0.0


def curve_id(config: Config, code: Mapping[str, str], prompts: Iterable[HeldOut]) -> str:
    """Hashes all but the weights that decides what an evaluation finds."""
    settings, temperature = settings_of(config), temperature_of(config)
    return _digest(
        [
            {key: settings[key] for key in _SECTIONS},
            {key: settings["rollout"][key] for key in _EPISODE_KEYS},
            {name: d for name, d in code.items() if name not in settings["algorithm"]["plugins"]},
            [config.eval.samples, config.eval.pass_reward, config.engine.served_model],
            [temperature, config.rollout.top_p, config.seed] if temperature else None,
            [item.key for item in prompts],
            *([config.rollout.top_k] if temperature and config.rollout.top_k else []),
            *([settings["environment"]] if config.environment else []),
            *filter(None, [config.chat_template_kwargs, config.rollout.reasoning_length]),
        ]
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
