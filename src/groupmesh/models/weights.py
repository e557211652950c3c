"""A policy's weights: the base model's, with an adapter merged or with all of them replaced."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from groupmesh.errors import GroupmeshError
from groupmesh.formats.policies import check_digest, policy_folder, weights_files
from groupmesh.models.names import name_in_text_model
from groupmesh.models.tensor_files import TensorFiles
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA, PolicyVersion

Weights = Mapping[str, Tensor]
OUTPUT_LAYER = "lm_head.weight"


def read_weights(policy: PolicyVersion) -> TensorFiles:
    check_digest(policy, folder := policy_folder(policy))
    return TensorFiles(weights_files(folder, policy.kind))


class LazyWeights(Mapping[str, Tensor]):
    """Makes each tensor when it is asked for, so that no whole extra copy is ever held."""

    def __init__(self, names: Collection[str], make: Callable[[str], Tensor]) -> None:
        self._names, self._make = names, make

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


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


class BaseWeights:
    """Keeps a model's weights as they were loaded, whatever is installed in it later."""

    def __init__(
        self, model: Any, tower: Collection[str] = (), read: Callable[[str], Tensor] | None = None
    ) -> None:
        """`read` gives the parameters of a model that keeps them on the disk."""
        #: The names of the vision encoder's weights, which full weights omit unless it is trained.
        self.tower = tower
        self._base = {name: parameter.data for name, parameter in model.named_parameters()}
        self._read = read or self._base.__getitem__
        layers = {f"{name}.weight": layer for name, layer in model.named_modules()}
        self._transposed = {name for name, layer in layers.items() if isinstance(layer, Conv1D)}
        # Outputs and inputs, which a quantized matrix's own shape does not tell.
        self._matrices = {
            name: (layer.out_features, layer.in_features)
            for name, layer in layers.items()
            if isinstance(layer, torch.nn.Linear) and (name in self._base or name == OUTPUT_LAYER)
        } | {name: tuple(self._base[name].shape)[::-1] for name in self._transposed}

    def under(self, policy: PolicyVersion) -> Weights:
        """Returns the policy's parameters by name. Those that it leaves alone are not copied."""
        base = self._base
        if not policy.uri:
            return LazyWeights(base, self._read)
        if policy.kind == WEIGHTS_KIND_LORA:
            adapter = self.mergeable(policy)
            return LazyWeights(base, lambda name: self.merged(adapter, name, self._read(name)))
        files = read_weights(policy)
        keys = self.keys_in(files, policy.uri)
        return LazyWeights(
            base,
            lambda name: (
                files[keys[name]].to(base[name].dtype) if name in keys else self._read(name)
            ),
        )

    def mergeable(self, policy: PolicyVersion) -> Adapter:
        if (adapter := self.adapter(policy)).factors.keys() - self._base.keys():
            raise GroupmeshError(
                f"{policy.uri} adapts an output layer that is tied to the embedding. Merge it with "
                "`groupmesh export`, and name that folder in `model`"
            )
        return adapter

    def keys_in(self, files: TensorFiles, uri: str) -> dict[str, str]:
        """Maps parameters to their names in files of full weights, which have to fit the model."""
        keys = {self._own(key): key for key in files}
        shapes = {name: files.shape(key) for name, key in keys.items()}
        frozen = {name: self._base[name].shape for name in self.tower}
        if frozen | shapes != {name: tensor.shape for name, tensor in self._base.items()}:
            raise GroupmeshError(f"{uri} holds the weights of another model")
        return keys

    def merged(
        self, adapter: Adapter, name: str, part: Tensor, place: Sequence[slice] = (slice(None),) * 2
    ) -> Tensor:
        """Adds the adapter's change, in float32, to a matrix or to its part at `place`."""
        if name not in adapter.factors:
            return part
        total = part.to(torch.float32, copy=True)
        up, down = (factor.to(total) for factor in adapter.factors[name])
        left, right = (down.T, up.T) if name in self._transposed else (up, down)
        return total.addmm_(left[place[0]], right[:, place[1]], alpha=adapter.scale).to(part.dtype)

    def share_kept_by_merging(self, policy: PolicyVersion) -> float:
        """Returns how much of an adapter survives the rounding of a few of the merged matrices."""
        adapter = self.adapter(policy)
        kept = whole = 0.0
        for name in list(adapter.factors)[:: 1 + len(adapter.factors) // 8]:
            wide = (base := self._read(name)).float()
            change = self.merged(adapter, name, wide) - wide
            kept += float(((self.merged(adapter, name, base) - wide) * change).sum())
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


def untie(model: Any) -> None:
    """Makes the output layer a parameter of its own, which still shares the embedding's memory."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.data)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def install(model: Any, weights: Weights) -> None:
    """Points the model's parameters at `weights`. Those that it lacks stay as they are."""
    for name, parameter in model.named_parameters():
        if name in weights:
            parameter.data = weights[name]
