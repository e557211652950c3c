"""A decoder of transformers' own layers, whose attention and linear layers are the engine's."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from groupmesh.models.architecture import recurrent_layers
from groupmesh.models.experts import (
    compute_one_by_one,
    expert_modules,
    recording_choices,
    routing_hashes,
)
from groupmesh.models.linear_attention import replace_linear_attention
from groupmesh.models.matmul import packed_matmul
from groupmesh.models.weights import Weights
from groupmesh.vision.encoder import position_ids
from groupmesh_services.engine.builtin.decoder import Adapted, Batch, Decoder, Linear

_ATTENTION = "groupmesh_cached"


class _LinearModule(torch.nn.Module):
    def __init__(self, linear: Linear, adapted: Adapted) -> None:
        super().__init__()
        self._linear, self._adapted = linear, adapted

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return self._linear(rows, self._adapted).view(*x.shape[:-1], -1)


class TransformersDecoder(Decoder):
    def __init__(self, model: Any, device: torch.device, axes: int = 1) -> None:
        super().__init__(model, device, axes)
        self.has_experts = bool(expert_modules(model))
        self.suits_graphs = not (self.has_experts or recurrent_layers(self.config))
        # Filled for each pass, since transformers gives a linear layer nothing but its input.
        self._adapted: list[Any] = []
        self._layers: Any = None
        self._experts: list[Any] = []

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self._layers = layers = self._with_weights(weights)
        layers.set_attn_implementation(_ATTENTION)
        replace_linear_attention(layers)
        if self.device.type == "cpu":
            compute_one_by_one(
                layers, lambda matrix, bias: packed_matmul(matrix.contiguous(), bias)
            )
        attending = (layer.self_attn for layer in layers.layers if hasattr(layer, "self_attn"))
        for index, attention in enumerate(attending):
            attention.cache_index = index
        self._experts = list(expert_modules(layers).values())

    def unload(self) -> None:
        super().unload()
        self._layers, self._experts = None, []

    def embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self._layers.embed_tokens(tokens)  # Gemma's scales them.
        return embedded

    def hidden(self, x: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        self._adapted[:] = batch.adapted
        try:
            with recording_choices(self._experts) as choices:
                states: Tensor = self._layers(
                    inputs_embeds=x[None],
                    position_ids=position_ids(positions[:, None]),
                    use_cache=False,
                    pack=batch,
                ).last_hidden_state
        finally:
            self._adapted.clear()
        self.routing = routing_hashes(choices, positions[0]) if choices else None
        return states[0]

    def _with_weights(self, weights: Weights) -> Any:
        """Copies the model's modules. `deepcopy` takes what its memo lists in place of a copy."""
        memo: dict[int, Any] = {id(b): b.to(self.device) for b in self._language.buffers()}
        for name, module in self._language.named_modules(prefix=self._name):
            if type(module) is torch.nn.Linear:
                self.linears.append(Linear(weights, self.device, name))
                memo[id(module)] = _LinearModule(self.linears[-1], self._adapted)
                continue
            for key, parameter in module.named_parameters(name, recurse=False):
                own = weights[key].to(self.device)
                memo[id(parameter)] = torch.nn.Parameter(own, requires_grad=False)
        return copy.deepcopy(self._language, memo)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    pack: Batch,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    if scaling != (usual := query.shape[-1] ** -0.5):
        query = query * (scaling / usual)
    qkv = torch.cat([states[0].transpose(0, 1) for states in (query, key, value)], 1).contiguous()
    sinks = None if s_aux is None else s_aux.to(qkv.dtype)
    return pack.attend(module.cache_index, qkv, sliding_window or 0, sinks)[None], None


AttentionInterface.register(_ATTENTION, _attention)
