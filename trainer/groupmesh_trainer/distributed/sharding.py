"""Divides a model among the ranks: by transformers' plans for tensor and expert parallelism, and
with FSDP2 over the rest of the same device mesh. An adapter is small, and each rank has its own."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from groupmesh.config.parallelism import Layout
from groupmesh.errors import UserError
from groupmesh.models.experts import expert_modules
from groupmesh.models.parallelism import check_parallelism
from groupmesh_trainer.distributed import progress

T = TypeVar("T")


class Scope(torch.nn.Module):
    """Runs code that uses a model. FSDP gathers what lies outside the layers for this call."""

    def __init__(self, model: Any = None) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Grid:
    """The ranks as a device mesh, with transformers' names for its dimensions."""

    def __init__(self, layout: Layout, device_type: str) -> None:
        def mesh(outer: str, inner: str, size: int) -> Any:
            shape = 1, layout.replicas, layout.shards * layout.tensor // size, size
            names = "pp", "dp_replicate", outer, inner
            return init_device_mesh(device_type, shape, mesh_dim_names=names)

        self.layout, self._dense = layout, mesh("fsdp", "tp", layout.tensor)
        # The same ranks, grouped by their experts.
        self._experts = mesh("efsdp", "ep", layout.experts) if layout.experts > 1 else None

    def distribute(self, model: Any, scope: Scope, dtype: torch.dtype, multimodal: bool) -> None:
        """Shards a model, which may be empty, and makes it the scope's.

        Only a layer at a time is ever whole. A vision encoder lies outside the layers, as ranks
        call that unequally often. Layers are gathered in `dtype`: if autocast had to round them,
        the backward pass would keep its copy of every layer.
        """
        if self.layout.tensor > 1 or self._experts:
            self._split(model, multimodal)
        model.tie_weights()
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        copies = ("dp_replicate",) * (self.layout.replicas > 1)
        if self._experts:
            for module in expert_modules(model).values():
                fully_shard(module, mesh=self._experts[(*copies, "efsdp")], mp_policy=precision)
        mesh, scope.model = self._dense[(*copies, "fsdp")], model
        for module in reversed(list((model.get_decoder() if multimodal else model).modules())):
            if isinstance(module, GradientCheckpointingLayer):
                fully_shard(module, mesh=mesh, mp_policy=precision)
                progress.tick_with(module)
        # Without this, a pass with no backward would leave the root's parameters whole.
        fully_shard(scope, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        for unit in scope.modules():
            if isinstance(unit, FSDPModule):  # Each rank's loss is its part of the whole.
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)

    def add_up(self, tensor: Tensor) -> None:
        """Sums a tensor in place, over the ranks that have other samples and the same part."""
        for name in ("fsdp", "dp_replicate"):
            if self._dense[name].size() > 1:
                distributed.all_reduce(tensor, group=self._dense.get_group(name))

    def _split(self, model: Any, multimodal: bool) -> None:
        layout = self.layout
        check_parallelism(model.config, layout.tensor, layout.experts, multimodal)
        from transformers.distributed import DistributedConfig
        from transformers.distributed.utils import TransformersDeviceMesh

        settings = DistributedConfig(
            tp_size=layout.tensor, fsdp_size=layout.shards, ep_size=layout.experts
        )
        settings.fsdp_size = 1  # That part is ours.
        meshes = TransformersDeviceMesh(self._dense, self._experts or self._dense)
        try:
            model.maybe_distribute_model(model, settings, meshes)
        except ValueError as error:
            raise UserError(f"trainer.tensor_parallel and expert_parallel: {error}") from None
