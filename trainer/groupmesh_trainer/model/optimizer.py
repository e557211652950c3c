"""Wraps AdamW with gradient clipping, loss scaling for float16, and an all-reduce across ranks."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from groupmesh.config.schema import TrainerSettings
from groupmesh.models.tensor_files import TensorFiles
from groupmesh.v1.adapters_pb2 import AdamSettings
from groupmesh_trainer.distributed import parts
from groupmesh_trainer.model.policy import Policy


class Optimizer:
    def __init__(self, policy: Policy, settings: TrainerSettings) -> None:
        self._usual = AdamSettings(
            beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=settings.weight_decay
        )
        self._usual.max_grad_norm, self._ranks = settings.max_grad_norm or 0, policy.ranks
        self._parameters, self._grid = policy.parameters, policy.grid
        #: This is true while the gradients hold a sum that no step has used yet.
        self.is_accumulating = False
        tensors = list(self._parameters.values())
        self._of_fsdp = list(filter(parts.is_fully_sharded, tensors))
        # Unless FSDP owns them, every gradient is a view of one buffer. A rank with no work then
        # adds zeros, and ranks meet once for each update, however many micro-batches each has.
        viewed = [p for p in tensors if not parts.is_fully_sharded(p)]
        shapes = [parts.local_part(p.detach()).shape for p in viewed]
        sizes = [shape.numel() for shape in shapes]
        self.gradient = torch.zeros(sum(sizes), device=policy.device)
        for p, shape, view in zip(viewed, shapes, self.gradient.split(sizes), strict=False):
            p.grad = parts.shaped_like(view.view(shape), p)
        # One fused step takes only tensors that lie on the same ranks.
        alike = defaultdict(list)
        for p in tensors:
            alike[p.ndim > 1, getattr(p, "device_mesh", None)].append(p)
        self._adamw = torch.optim.AdamW([{"params": own} for own in alike.values()], fused=True)
        self._scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.half)
        self._scaler.scale(self.gradient.sum())  # Sets it up, for a rank that has no work.

    def clear(self) -> None:
        self.gradient.zero_()
        for parameter in self._of_fsdp:
            parameter.grad = None

    def accumulate(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    @torch.no_grad()
    def apply(self, rate: float, adam: AdamSettings | None = None) -> float:
        """Takes one step, unless the gradient's norm is not finite. Returns that norm unclipped."""
        adam = adam or self._usual
        self.is_accumulating = False
        if not self._grid:
            self._ranks.all_reduce(self.gradient)
        elif len(self.gradient):
            self._grid.add_up(self.gradient)
        self._scaler.unscale_(self._adamw)
        if math.isfinite(norm := self._norm()):
            if (limit := adam.max_grad_norm) and norm > limit:
                for part in (self.gradient, *(p.grad for p in self._of_fsdp if p.grad is not None)):
                    parts.local_part(part).mul_(limit / (norm + 1e-6))
            for group in self._adamw.param_groups:
                decay = adam.weight_decay * (group["params"][0].ndim > 1)
                group.update(
                    lr=rate, betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=decay
                )
            self._scaler.step(self._adamw)
        self._scaler.update()
        return norm

    def state_tensors(self) -> list[Tensor]:
        return [value for state in self._adamw.state.values() for value in state.values()]

    def named_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Returns the optimizer's tensors, and the loss scaler's state."""
        tensors = {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._adamw.state.get(parameter, {}).items()
        }
        return tensors, {"scaler": self._scaler.state_dict()}

    def restore(self, files: TensorFiles, state: dict[str, Any]) -> None:
        self.is_accumulating = False
        self._adamw.state.clear()
        for label in files:
            name, _, key = label.rpartition("/")
            parameter = self._parameters[name]
            value = self.gradient.new_zeros(()) if key == "step" else torch.zeros_like(parameter)
            parts.read_part(value, files, label)
            self._adamw.state[parameter][key] = value
        if state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])

    def _norm(self) -> float:
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        if not self._grid:
            return float(torch.nn.utils.get_total_norm(gradients))
        own = [parts.local_part(g) for g in gradients if parts.is_first_copy(g, self._ranks.rank)]
        square = torch.nn.utils.get_total_norm(own).cpu().double().square()
        return float(self._ranks.all_reduce(square).sqrt())
