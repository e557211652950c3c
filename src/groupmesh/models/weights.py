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
from groupmesh.formats.policies import policy_folder, weights_file
from groupmesh.models.names import name_in_text_model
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
    #: For each matrix that it changes, LoRA's B of [outputs, rank] and A of [rank, inputs].
    factors: dict[str, tuple[Tensor, Tensor]]
    scale: float

    def split(self, names: Collection[str]) -> tuple["Adapter", "Adapter"]:
        """Returns the adapter's part for the matrices with these names, and the rest."""
        named = {name: pair for name, pair in self.factors.items() if name in names}
        rest = {name: pair for name, pair in self.factors.items() if name not in names}
        return Adapter(named, self.scale), Adapter(rest, self.scale)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Adapter":
        factors = self.factors.items()
        moved = {n: (up.to(device, dtype), down.to(device, dtype)) for n, (up, down) in factors}
        return Adapter(moved, self.scale)


class _Merged(Mapping[str, Tensor]):
    """Merges each matrix when it is asked for, so that no whole extra copy is ever held."""

    def __init__(self, base: Weights, adapter: Adapter, transposed: Collection[str]) -> None:
        self._base, self._adapter, self._transposed = base, adapter, transposed

    def __getitem__(self, name: str) -> Tensor:
        base = self._base[name]
        if name not in self._adapter.factors:
            return base
        total = base.to(torch.float32, copy=True)
        up, down = (factor.to(total) for factor in self._adapter.factors[name])
        left, right = (down.T, up.T) if name in self._transposed else (up, down)
        return total.addmm_(left, right, alpha=self._adapter.scale).to(base.dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)


class BaseWeights:
    """Keeps a model's weights as they were loaded, whatever is installed in it later."""

    def __init__(self, model: Any, tower: Collection[str] = ()) -> None:
        #: The names of the vision encoder's weights, which full weights omit unless it is trained.
        self.tower = tower
        self._base = {name: parameter.data for name, parameter in model.named_parameters()}
        layers = {f"{name}.weight": layer for name, layer in model.named_modules()}
        self._transposed = {name for name, layer in layers.items() if isinstance(layer, Conv1D)}
        # Outputs and inputs, which a quantized matrix's own shape does not tell.
        self._matrices = {
            name: (layer.out_features, layer.in_features)
            for name, layer in layers.items()
            if isinstance(layer, torch.nn.Linear) and name in self._base
        } | {name: tuple(self._base[name].T.shape) for name in self._transposed}

    def under(self, policy: PolicyVersion) -> Weights:
        """Returns the policy's parameters by name. Those that it leaves alone are not copied."""
        if not policy.uri:
            return self._base
        if policy.kind == WEIGHTS_KIND_LORA:
            return _Merged(self._base, self.adapter(policy), self._transposed)
        stored = {self._own(name): value for name, value in read_weights(policy).items()}
        frozen = {name: self._base[name] for name in self.tower if name not in stored}
        if _shapes(stored | frozen) != _shapes(self._base):
            raise GroupmeshError(f"{policy.uri} holds the weights of another model")
        return {name: stored[name].to(self._base[name]) for name in stored} | frozen

    def share_kept_by_merging(self, policy: PolicyVersion) -> float:
        """Returns how much of an adapter survives the rounding of a few of the merged matrices."""
        adapter = self.adapter(policy)
        names = list(adapter.factors)[:: 1 + len(adapter.factors) // 8]
        wide = {name: self._base[name].float() for name in names}
        merged, exact = (_Merged(base, adapter, self._transposed) for base in (self._base, wide))
        kept = whole = 0.0
        for name in names:
            change = exact[name] - wide[name]
            kept += float(((merged[name] - wide[name]) * change).sum())
            whole += float(change.square().sum())
        return kept / whole if whole else 1.0

    def changes_tower(self, weights: Weights) -> bool:
        return any(weights[name] is not self._base[name] for name in self.tower)

    def adapter(self, policy: PolicyVersion) -> Adapter:
        adapter, factors = read_weights(policy), {}
        for key in (key for key in adapter if key.endswith(".lora_A.weight")):
            layer = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            up, down = adapter[key.replace(".lora_A.", ".lora_B.")], adapter[key]
            name = self._own(f"{layer}.weight")
            if self._matrices.get(name) != (len(up), down.shape[1]):
                raise GroupmeshError(f"{policy.uri} adapts {layer} of another model")
            factors[name] = up, down
        if 2 * sum(key.endswith(".lora_A.weight") for key in adapter) != len(adapter):
            raise GroupmeshError(f"{policy.uri} holds tensors that are not LoRA matrices")
        settings = json.loads((policy_folder(policy) / "adapter_config.json").read_bytes())
        return Adapter(factors, settings["lora_alpha"] / settings["r"])

    def _own(self, name: str) -> str:
        return name if name in self._base else name_in_text_model(name)


def install(model: Any, weights: Weights) -> None:
    """Points the model's parameters at `weights`. Those that it lacks stay as they are."""
    for name, parameter in model.named_parameters():
        if name in weights:
            parameter.data = weights[name]


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}
