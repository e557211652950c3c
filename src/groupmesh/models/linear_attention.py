"""Qwen3.5's linear attention (a gated delta rule), for sequences that lie end to end.

transformers has no interface for it, as it has for attention. So this layer takes the place of its
own, with the same parameters, and leaves to a `Recurrence` what depends on the sequences.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

_CHUNK = 64


class DeltaInputs(NamedTuple):
    """The first three are [..., heads, width], and the others [..., heads]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor


class Recurrence(Protocol):
    def convolve(self, layer: int, inputs: Tensor, taps: Tensor) -> Tensor:
        """Convolves [tokens, channels] causally with [kernel, channels], whose last is for now."""

    def scan(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """Applies the delta rule along each sequence, and returns [tokens, heads, width]."""


def delta_rule(inputs: DeltaInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the outputs and last states of [sequences, tokens, ...]. A token of zeros is padding.
    transformers takes the kernel of flash-linear-attention, if that is installed."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    query, key, value, log_decay, beta = inputs
    options = {"chunk_size": min(query.shape[1], _CHUNK)} if query.is_cpu else {}
    output, last = torch_chunk_gated_delta_rule(
        *(query, key, value),
        g=log_decay,
        beta=beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **options,
    )
    return output, last


class LinearAttention(torch.nn.Module):
    """transformers' module becomes this in place, since FSDP refers to it to gather its weights."""

    def forward(self, hidden_states: Tensor, *, pack: Any, **unused: Any) -> Tensor:
        own: Any = self
        x, recurrence, heads = hidden_states[0], pack.recurrence, own.num_v_heads
        mixed, gate = own.in_proj_qkv(x), own.in_proj_z(x)
        beta, rate = own.in_proj_b(x).sigmoid(), own.in_proj_a(x).float()
        with torch.autocast(x.device.type, enabled=False):
            taps = own.conv1d.weight[:, 0].T.to(
                torch.float32, memory_format=torch.contiguous_format
            )
            mixed = silu(recurrence.convolve(own.layer_idx, mixed.float(), taps)).to(mixed.dtype)
            *both, value = mixed.split([own.key_dim, own.key_dim, own.value_dim], 1)
            query, key = (
                states.unflatten(1, (own.num_k_heads, -1)).repeat_interleave(
                    heads // own.num_k_heads, 1
                )
                for states in both
            )
            log_decay = -own.A_log.float().exp() * softplus(rate + own.dt_bias)
            inputs = DeltaInputs(query, key, value.unflatten(1, (heads, -1)), log_decay, beta)
            output = recurrence.scan(own.layer_idx, inputs).flatten(0, 1)
        gated: Tensor = own.norm(output, gate.reshape(output.shape))
        result: Tensor = own.out_proj(gated.view(1, len(x), -1))
        return result


def replace_linear_attention(decoder: Any) -> None:
    for layer in decoder.layers:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn.__class__ = LinearAttention
