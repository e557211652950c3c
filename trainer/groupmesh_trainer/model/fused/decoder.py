"""Runs the decoder's layers, from embeddings to the hidden states that the LM head reads."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from groupmesh.models.rope import rope_at
from groupmesh_trainer.model.fused.pointwise import RoPE, SwiGLU, normed
from groupmesh_trainer.model.fused.projection import Projection
from groupmesh_trainer.model.packing import Pack


class _Layer:
    def __init__(self, layer: Any, config: Any) -> None:
        self._layer, attention, mlp = layer, layer.self_attn, layer.mlp
        self._heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self._qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = Projection(attention.o_proj)
        self._gate_up = Projection(mlp.gate_proj, mlp.up_proj)
        self._down = Projection(mlp.down_proj)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, pack: Pack) -> Tensor:
        layer, attention = self._layer, self._layer.self_attn
        qkv = self._qkv(normed(x, layer.input_layernorm))
        query, key, value = qkv.view(len(x), -1, attention.head_dim).split(self._heads, 1)
        if hasattr(attention, "q_norm"):  # Qwen3's.
            query, key = normed(query, attention.q_norm), normed(key, attention.k_norm)
        query, key = RoPE.apply(query, cos, sin), RoPE.apply(key, cos, sin)
        x = x + self._out(pack.attend(query, key, value, attention.scaling).flatten(1))
        gated = SwiGLU.apply(self._gate_up(normed(x, layer.post_attention_layernorm)))
        return x + self._down(gated)


class FusedDecoder:
    def __init__(self, decoder: Any, recompute: bool) -> None:
        self._decoder, self._recompute = decoder, recompute
        self._layers = [_Layer(layer, decoder.config) for layer in decoder.layers]

    def __call__(self, x: Tensor, pack: Pack) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            given = *rope_at(self._decoder.rotary_emb, x, pack.position_ids), pack
            for layer in self._layers:
                if self._recompute:
                    x = checkpoint(layer, x, *given, use_reentrant=False)
                else:
                    x = layer(x, *given)
            return normed(x, self._decoder.norm)
