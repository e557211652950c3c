"""Loads the weights that a run starts from, which are its KL reference too."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from groupmesh.config.schema import Lora
from groupmesh.errors import GroupmeshError, UserError, describe
from groupmesh.formats.policies import read_policy
from groupmesh.models.weights import Adapter, BaseWeights, read_weights
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA
from groupmesh_trainer.distributed.parts import local_part, place_of, read_part, whole


@contextmanager
def _naming_the_key() -> Iterator[None]:
    try:
        yield
    except (GroupmeshError, OSError) as error:
        raise UserError(f"start_from: {describe(error)}") from None


def read_adapter(model: Any, start: Path) -> Adapter:
    """Returns the starting adapter, once it is known to fit the model, which has none yet."""
    with _naming_the_key():
        return BaseWeights(model).adapter(read_policy(start))


@torch.no_grad()
def load_adapter(parameters: Mapping[str, Tensor], adapter: Adapter, lora: Lora) -> None:
    """Makes the run's adapter compute what the starting one does, whatever its own alpha.

    Further ranks and layers keep LoRA's usual start, a random A and a zero B, so they can learn.
    """
    for name, (up, down) in adapter.factors.items():
        layer, rank = name.removesuffix(".weight"), len(down)
        a, b = (parameters.get(f"base_model.model.{layer}.lora_{x}.weight") for x in "AB")
        if a is None or b is None:
            raise UserError(
                f"start_from: its weights adapt {layer}, and this run does not. See "
                "trainer.lora.targets and vision.train_tower, or set trainer.lora to null"
            )
        new_a, new_b = whole(a).clone(), whole(b).clone()
        padding = ~down.any(1) & ~up.any(0)  # It would never get a gradient.
        new_a[:rank] = torch.where(padding[:, None].to(a.device), new_a[:rank], down.to(new_a))
        new_b[:, :rank] = up.to(new_b) * (adapter.scale * lora.rank / lora.alpha)
        for factor, new in ((a, new_a), (b, new_b)):
            local_part(factor).copy_(new[place_of(factor)])


@torch.no_grad()
def load_whole(model: Any, start: Path, tower: Collection[str], trains_tower: bool) -> None:
    """Puts the starting weights into a model that trains all of them, merging an adapter."""
    parameters = dict(model.named_parameters())
    with _naming_the_key():
        base, policy = BaseWeights(model, tower), read_policy(start)
        if policy.kind == WEIGHTS_KIND_LORA:
            adapter = base.mergeable(policy)
            for name in (changed := set(adapter.factors)):
                part, place = local_part(parameters[name]), place_of(parameters[name])
                part.copy_(base.merged(adapter, name, part, place))
        else:
            files = read_weights(policy)
            changed = set(keys := base.keys_in(files, policy.uri))
            for name, key in keys.items():
                read_part(parameters[name], files, key)
        if not trains_tower and changed.intersection(tower):
            raise UserError("its weights change the vision encoder. Set vision.train_tower")


class Snapshot:
    """Keeps this rank's part of an adapter on the host, as it is now."""

    def __init__(self, parameters: Collection[Tensor]) -> None:
        self._parameters = parameters
        self._values = [part.to("cpu", copy=True) for part in self._parts()]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        current = [part.clone() for part in self._parts()]
        try:
            self._set(self._values)
            yield
        finally:
            self._set(current)

    def _parts(self) -> list[Tensor]:
        return [local_part(parameter.detach()) for parameter in self._parameters]

    def _set(self, values: list[Tensor]) -> None:
        for part, value in zip(self._parts(), values, strict=True):
            part.copy_(value)
