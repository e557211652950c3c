"""A policy's weights: the base model's, with an adapter merged or with all of them replaced."""

import hashlib
import json
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from groupmesh.errors import GroupmeshError
from groupmesh.runs.policies import policy_folder, weights_file
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA, PolicyVersion


def read_weights(policy: PolicyVersion) -> dict[str, Tensor]:
    path = weights_file(policy_folder(policy), policy.kind)
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != policy.digest:
        raise GroupmeshError(f"{path} does not match its digest")
    return safetensors.torch.load(content)


class BaseWeights:
    """Keeps a model's weights as loaded, so that merging never accumulates rounding."""

    def __init__(self, model: Any) -> None:
        self._base = {name: parameter.data for name, parameter in model.named_parameters()}
        self._transposed = {name for name, m in model.named_modules() if isinstance(m, Conv1D)}

    def under(self, policy: PolicyVersion) -> dict[str, Tensor]:
        """Every parameter by name. Those that the policy leaves alone are not copied."""
        if not policy.uri:
            return dict(self._base)
        stored = read_weights(policy)
        if policy.kind == WEIGHTS_KIND_LORA:
            return self._base | self._merged(stored, policy)
        if _shapes(stored) != _shapes(self._base):
            raise GroupmeshError(f"{policy.uri} holds the weights of another model")
        return {name: stored[name].to(base) for name, base in self._base.items()}

    def _merged(self, adapter: dict[str, Tensor], policy: PolicyVersion) -> dict[str, Tensor]:
        settings = json.loads((policy_folder(policy) / "adapter_config.json").read_bytes())
        scale = settings["lora_alpha"] / settings["r"]
        merged = {}
        for key in (key for key in adapter if key.endswith(".lora_A.weight")):
            layer = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            left, right = adapter[key.replace(".lora_A.", ".lora_B.")], adapter[key]
            if layer in self._transposed:
                left, right = right.T, left.T
            base = self._base.get(f"{layer}.weight")
            if base is None or base.shape != (len(left), right.shape[1]):
                raise GroupmeshError(f"{policy.uri} adapts {layer} of another model")
            total = base.to(torch.float32, copy=True)
            total.addmm_(left.to(total), right.to(total), alpha=scale)
            merged[f"{layer}.weight"] = total.to(base.dtype)
        if 2 * len(merged) != len(adapter):
            raise GroupmeshError(f"{policy.uri} holds tensors that are not LoRA matrices")
        return merged


def install(model: Any, weights: dict[str, Tensor]) -> None:
    for name, parameter in model.named_parameters():
        parameter.data = weights[name]


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}
