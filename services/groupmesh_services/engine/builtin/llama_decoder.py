"""A Llama-style decoder's arithmetic, with fused projections."""

from dataclasses import dataclass

import torch
from torch import Tensor

from groupmesh.models.rope import rope_at
from groupmesh.models.weights import Weights
from groupmesh_services.engine.builtin.decoder import Adapted, Batch, Decoder, Linear


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Linear
    # Qwen3 normalises each query and key head: [heads + kv_heads, width].
    head_norm: Tensor | None
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class LlamaDecoder(Decoder):
    def load(self, weights: Weights) -> None:
        name, depth = self._name, self.config.num_hidden_layers
        self._layers = [self._layer(weights, f"{name}.layers.{i}") for i in range(depth)]
        self.linears = [
            linear for x in self._layers for linear in (x.qkv, x.out, x.gate_up, x.down)
        ]
        self._norm = weights[f"{name}.norm.weight"].to(self.device)
        super().load(weights)

    def unload(self) -> None:
        super().unload()
        self._layers = []
        vars(self).pop("_norm", None)

    def hidden(self, x: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        attend, adapted, _ = batch
        operations, width, epsilon = self.operations, self._heads.width, self.config.rms_norm_eps
        cos, sin = (part.contiguous() for part in rope_at(self._language.rotary_emb, x, positions))
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(operations.rms_norm(x, layer.attention_norm, epsilon), adapted)
            qkv = qkv.view(len(x), -1, width)
            operations.rope(qkv, cos, sin, layer.head_norm, epsilon)
            x += layer.out(attend(index, qkv), adapted)
            both = layer.gate_up(operations.rms_norm(x, layer.mlp_norm, epsilon), adapted)
            x += layer.down(operations.swiglu(both), adapted)
        return x

    def logits(self, hidden: Tensor, adapted: Adapted = ()) -> Tensor:
        normed = self.operations.rms_norm(hidden, self._norm, self.config.rms_norm_eps)
        return self._head(normed, adapted)

    def _layer(self, weights: Weights, name: str) -> _Layer:
        attention, mlp, device = f"{name}.self_attn", f"{name}.mlp", self.device
        head_norm = None
        if f"{attention}.q_norm.weight" in weights:
            query, key = (weights[f"{attention}.{kind}_norm.weight"].to(device) for kind in "qk")
            head_norm = torch.stack([query] * self._heads.queries + [key] * self._heads.keys)
        return _Layer(
            attention_norm=weights[f"{name}.input_layernorm.weight"].to(device),
            qkv=Linear(weights, device, *(f"{attention}.{kind}_proj" for kind in "qkv")),
            head_norm=head_norm,
            out=Linear(weights, device, f"{attention}.o_proj"),
            mlp_norm=weights[f"{name}.post_attention_layernorm.weight"].to(device),
            gate_up=Linear(weights, device, f"{mlp}.gate_proj", f"{mlp}.up_proj"),
            down=Linear(weights, device, f"{mlp}.down_proj"),
        )
