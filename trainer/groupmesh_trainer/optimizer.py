"""AdamW with a schedule, clipping, loss scaling for float16, and a sum across ranks."""

import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from groupmesh.config.schema import Trainer
from groupmesh_trainer.policy import Policy
from groupmesh_trainer.ranks import Ranks


def learning_rate(settings: Trainer, step: int) -> float:
    """A function of the step, from 1, so that a checkpoint needs no scheduler state."""
    peak, warmup = settings.learning_rate or 0.0, settings.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (settings.steps - warmup)
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * shapes[settings.schedule]


class Optimizer:
    def __init__(self, policy: Policy, settings: Trainer, ranks: Ranks) -> None:
        self._settings = settings
        self._ranks = ranks
        self._parameters = policy.parameters
        tensors = list(self._parameters.values())
        # Every gradient is a view of one buffer. A rank with no work then adds zeros, and ranks
        # meet once for each update, however many micro-batches each has.
        self.gradient = torch.zeros(sum(p.numel() for p in tensors), device=policy.device)
        for p, view in zip(tensors, self.gradient.split([p.numel() for p in tensors]), strict=True):
            p.grad = view.view_as(p)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in tensors if p.ndim > 1]},
            {"params": [p for p in tensors if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
        self._scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.half)
        self._scaler.scale(self.gradient[0])  # Sets it up, for a rank that has no work.

    def clear(self) -> None:
        self.gradient.zero_()

    def accumulate(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def apply(self, step: int) -> float:
        """Returns the norm before clipping. If that is not finite, the weights stay as they are."""
        self._ranks.sum(self.gradient)
        self._scaler.unscale_(self._adamw)
        tensors = list(self._parameters.values())
        norm = torch.nn.utils.get_total_norm([p.grad for p in tensors if p.grad is not None])
        if norm.isfinite():
            if self._settings.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(tensors, self._settings.max_grad_norm, norm)
            for group in self._adamw.param_groups:
                group["lr"] = learning_rate(self._settings, step)
            self._scaler.step(self._adamw)
        self._scaler.update()
        return float(norm)

    def save(self, path: Path) -> dict[str, Any]:
        """Returns the part of the state that is not tensors."""
        tensors = {
            f"{name}/{key}": value.cpu()
            for name, parameter in self._parameters.items()
            for key, value in self._adamw.state.get(parameter, {}).items()
        }
        safetensors.torch.save_file(tensors, path)
        return {"scaler": self._scaler.state_dict()}

    def restore(self, path: Path, state: dict[str, Any]) -> None:
        for label, value in safetensors.torch.load_file(path).items():
            name, _, key = label.rpartition("/")
            self._adamw.state[self._parameters[name]][key] = value.to(self.gradient, copy=True)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
