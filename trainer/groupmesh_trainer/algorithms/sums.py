"""The training API's losses. Each is a sum over tokens, so gradients add up across calls."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from groupmesh.errors import UserError, suggest

_OPTIONS: dict[str, dict[str, float]] = {
    "cross_entropy": {},
    "importance_sampling": {},
    "ppo": {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2},
    "cispo": {"clip_low_threshold": 0.0, "clip_high_threshold": 4.0},
    "dro": {"beta": 0.05},
}


@dataclass(frozen=True)
class SumLoss:
    name: str
    options: Mapping[str, float]

    @classmethod
    def of(cls, name: str, options: Mapping[str, float]) -> "SumLoss":
        if name not in _OPTIONS:
            raise UserError(
                f"the loss {name!r:.80} is not supported. {suggest(name[:80], _OPTIONS)}"
            )
        for key, value in options.items():
            if key not in _OPTIONS[name] or not math.isfinite(value):
                raise UserError(
                    f"{name} takes no {key:.80}={value}. {suggest(key[:80], _OPTIONS[name])}"
                )
        return cls(name, _OPTIONS[name] | dict(options))

    @property
    def columns(self) -> set[str]:
        """Names those that it needs. Every loss also takes `weights`."""
        return set() if self.name == "cross_entropy" else {"advantages", "sampler_log_probs"}

    def __call__(self, log_probs: Tensor, columns: Mapping[str, Tensor]) -> Tensor:
        weights = columns["weights"]
        if self.name == "cross_entropy":
            return -(weights * log_probs).sum()
        advantages = columns["advantages"]
        # A token that does not count may hold any sampler's logprob, and must not overflow.
        counts = weights != 0 if self.name == "dro" else weights * advantages != 0
        log_ratio = torch.where(counts, log_probs - columns["sampler_log_probs"], 0)
        ratio, bounds = log_ratio.exp(), list(self.options.values())
        match self.name:
            case "importance_sampling":
                gain = ratio * advantages
            case "ppo":
                gain = torch.minimum(ratio * advantages, ratio.clamp(*bounds) * advantages)
            case "cispo":
                gain = ratio.detach().clamp(*bounds) * log_probs * advantages
            case _:
                gain = log_probs * advantages - 0.5 * self.options["beta"] * log_ratio.square()
        return -(weights * gain).sum()
