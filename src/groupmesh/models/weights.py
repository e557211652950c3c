"""A policy's weights: the base model's, with an adapter merged or with all of them replaced."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from groupmesh.errors import GroupmeshError
from groupmesh.runs.policies import policy_folder, weights_file
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA, PolicyVersion

Weights = Mapping[str, Tensor]


def read_weights(policy: PolicyVersion) -> dict[str, Tensor]:
    path = weights_file(policy_folder(policy), policy.kind)
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != policy.digest:
        raise GroupmeshError(f"{path} does not match its digest")
    return safetensors.torch.load(content)


@dataclass(frozen=True)
class Adapter:
    #: For each matrix that it changes, two whose scaled product is added to it.
    factors: dict[str, tuple[Tensor, Tensor]]
    scale: float


class _Merged(Mapping[str, Tensor]):
    """Merges each matrix when it is asked for, so that no whole extra copy is ever held."""

    def __init__(self, base: Weights, adapter: Adapter) -> None:
        self._base, self._factors, self._scale = base, adapter.factors, adapter.scale

    def __getitem__(self, name: str) -> Tensor:
        base = self._base[name]
        if name not in self._factors:
            return base
        total = base.to(torch.float32, copy=True)
        left, right = self._factors[name]
        return total.addmm_(left.to(total), right.to(total), alpha=self._scale).to(base.dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)


class BaseWeights:
    """Keeps a model's weights as loaded, so that merging never accumulates rounding."""

    def __init__(self, model: Any, tower: Collection[str] = ()) -> None:
        #: The names of a vision tower's, which full weights leave out unless it is trained.
        self.tower = tower
        self._model, self._device = model, model.device
        self._kept = {name: parameter.data for name, parameter in model.named_parameters()}
        self._transposed = {name for name, m in model.named_modules() if isinstance(m, Conv1D)}

    @property
    def _base(self) -> dict[str, Tensor]:
        if next(iter(self._kept.values())).device != self._device:
            self._move(self._device)
        return self._kept

    def move_to_host(self) -> None:
        """Frees a GPU. They move back when they are next asked for."""
        self._move(torch.device("cpu"))

    def _move(self, device: torch.device) -> None:
        self._kept = {name: tensor.to(device) for name, tensor in self._kept.items()}
        install(self._model, self._kept)

    def under(self, policy: PolicyVersion) -> Weights:
        """Every parameter by name. Those that the policy leaves alone are not copied."""
        if not policy.uri:
            return self._base
        if policy.kind == WEIGHTS_KIND_LORA:
            return self.merged(self.adapter(policy))
        stored = read_weights(policy)
        frozen = {name: self._base[name] for name in self.tower if name not in stored}
        if _shapes(stored | frozen) != _shapes(self._base):
            raise GroupmeshError(f"{policy.uri} holds the weights of another model")
        return {name: stored[name].to(self._base[name]) for name in stored} | frozen

    def changed_tower(self, weights: Weights) -> dict[str, Tensor]:
        """Those of the vision tower's that are not the base model's."""
        found = ((name, weights[name]) for name in self.tower)
        return {name: tensor for name, tensor in found if tensor is not self._base[name]}

    def merged(self, adapter: Adapter) -> Weights:
        return _Merged(self._base, adapter)

    def adapter(self, policy: PolicyVersion) -> Adapter:
        adapter, factors = read_weights(policy), {}
        for key in (key for key in adapter if key.endswith(".lora_A.weight")):
            layer = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            left, right = adapter[key.replace(".lora_A.", ".lora_B.")], adapter[key]
            if layer in self._transposed:
                left, right = right.T, left.T
            base = self._base.get(f"{layer}.weight")
            if base is None or base.shape != (len(left), right.shape[1]):
                raise GroupmeshError(f"{policy.uri} adapts {layer} of another model")
            factors[f"{layer}.weight"] = left, right
        if 2 * len(factors) != len(adapter):
            raise GroupmeshError(f"{policy.uri} holds tensors that are not LoRA matrices")
        settings = json.loads((policy_folder(policy) / "adapter_config.json").read_bytes())
        return Adapter(factors, settings["lora_alpha"] / settings["r"])


def install(model: Any, weights: Weights) -> None:
    for name, parameter in model.named_parameters():
        parameter.data = weights[name]


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}
