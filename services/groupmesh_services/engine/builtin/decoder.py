"""A Llama-style decoder's arithmetic, with fused projections and no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from groupmesh.models.products import product_with
from groupmesh.models.rotation import rotation_at
from groupmesh.models.weights import Adapter, Weights
from groupmesh_services.engine.builtin.kernels import fastest_operations
from groupmesh_services.engine.builtin.operations import Adapt, Attention, Heads, Operations


class Deltas:
    """An adapter that is not merged. Its factors are fused as the projections are."""

    def __init__(self, adapter: Adapter, operations: Operations) -> None:
        self.adapter, self._operations = adapter, operations
        self._fused: dict[Any, Adapt | None] = {}

    def of(self, widths: tuple[tuple[str, int], ...], x: Tensor) -> Adapt | None:
        """For the layers with these names and output widths, if it adapts any of them."""
        if widths not in self._fused:
            given, nothing = self.adapter.factors, torch.empty(0, x.shape[1])
            pairs = [
                given.get(f"{name}.weight", (torch.empty(n, 0), nothing)) for name, n in widths
            ]
            down = torch.cat([right for _, right in pairs]).mul_(self.adapter.scale)
            up = torch.block_diag(*(left for left, _ in pairs))
            self._fused[widths] = self._operations.for_adapter(down, up, x) if len(down) else None
        return self._fused[widths]


# Each adapter, with the places of the tokens that it applies to.
Adapted = Sequence[tuple[Deltas, Tensor]]


class Linear:
    """Several layers with one input, as one product."""

    def __init__(self, weights: Weights, *names: str) -> None:
        biases = [weights[f"{name}.bias"] for name in names if f"{name}.bias" in weights]
        matrices = [weights[f"{name}.weight"] for name in names]
        self._widths = tuple(zip(names, map(len, matrices), strict=True))
        self._product = product_with(
            torch.cat(matrices) if len(matrices) > 1 else matrices[0],
            torch.cat(biases) if biases else None,
        )

    def __call__(self, x: Tensor, adapted: Adapted = ()) -> Tensor:
        y = self._product(x)
        for deltas, places in adapted:
            if adapt := deltas.of(self._widths, x):
                adapt(y, x, places)
        return y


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


class Decoder:
    def __init__(self, model: Any) -> None:
        config, language = model.config.get_text_config(), model.get_decoder()
        self._name = next(name for name, module in model.named_modules() if module is language)
        self.depth: int = config.num_hidden_layers
        width = language.layers[0].self_attn.head_dim
        self._heads = Heads(config.num_attention_heads, config.num_key_value_heads, width)
        self.operations = fastest_operations(self._heads, model.dtype, model.device)
        self._epsilon = config.rms_norm_eps
        self._rotary = language.rotary_emb
        self._head_source: Tensor | None = None
        self._layers: list[_Layer] = []

    def load(self, weights: Weights) -> None:
        self._layers.clear()  # First, so that two versions are never in memory.
        name = self._name
        self._layers += (self._layer(weights, f"{name}.layers.{i}") for i in range(self.depth))
        self.embedding = weights[f"{name}.embed_tokens.weight"]
        self._norm = weights[f"{name}.norm.weight"]
        head = "lm_head" if "lm_head.weight" in weights else f"{name}.embed_tokens"
        if weights[f"{head}.weight"] is not self._head_source:  # An adapter leaves it alone.
            self._head = Linear(weights, head)
            self._head_source = weights[f"{head}.weight"]

    def unload(self) -> None:
        self._layers.clear()
        self._head_source = None
        for name in ("embedding", "_norm", "_head"):
            vars(self).pop(name, None)

    def empty_stretch(self, length: int) -> Tensor:
        return self.embedding.new_empty(2 * self.depth, self._heads.keys, length, self._heads.width)

    def hidden(self, x: Tensor, positions: Tensor, attend: Attention, adapted: Adapted) -> Tensor:
        """From embeddings, which it overwrites, and positions of [axes, tokens]."""
        operations, width, epsilon = self.operations, self._heads.width, self._epsilon
        cos, sin = (part.contiguous() for part in rotation_at(self._rotary, x, positions))
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(operations.norm(x, layer.attention_norm, epsilon), adapted)
            qkv = qkv.view(len(x), -1, width)
            if layer.head_norm is not None:
                qk = qkv[:, : len(layer.head_norm)]
                torch.mul(functional.rms_norm(qk, [width], None, epsilon), layer.head_norm, out=qk)
            operations.rotate(qkv, cos, sin)
            x += layer.out(attend(index, qkv), adapted)
            both = layer.gate_up(operations.norm(x, layer.mlp_norm, epsilon), adapted)
            x += layer.down(operations.gate(both), adapted)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self.operations.norm(hidden, self._norm, self._epsilon))

    def _layer(self, weights: Weights, name: str) -> _Layer:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        head_norm = None
        if f"{attention}.q_norm.weight" in weights:
            query, key = (weights[f"{attention}.{kind}_norm.weight"] for kind in "qk")
            head_norm = torch.stack([query] * self._heads.queries + [key] * self._heads.keys)
        return _Layer(
            attention_norm=weights[f"{name}.input_layernorm.weight"],
            qkv=Linear(weights, *(f"{attention}.{kind}_proj" for kind in "qkv")),
            head_norm=head_norm,
            out=Linear(weights, f"{attention}.o_proj"),
            mlp_norm=weights[f"{name}.post_attention_layernorm.weight"],
            gate_up=Linear(weights, f"{mlp}.gate_proj", f"{mlp}.up_proj"),
            down=Linear(weights, f"{mlp}.down_proj"),
        )
