"""PEFT's LoRA layer, computed as a `Projection`. It is for transformers' own decoder layers."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from groupmesh_trainer.model.fused.projection import Projection


class FusedLoraLinear(lora.Linear):  # type: ignore[misc]
    def forward(self, x: Tensor, *unused: Any, **also_unused: Any) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.base_layer.weight.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return Projection(self)(rows).view(*x.shape[:-1], -1)
