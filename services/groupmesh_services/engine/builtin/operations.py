"""What a decoder does between its matmuls, in torch. It works on any device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from groupmesh.models.cuda import to_device
from groupmesh.models.sinks import with_sinks
from groupmesh_services.engine.builtin.kv_cache import KVCache

# Adds an adapter's part to a layer's output, from its input, for the rows at some indices.
Adapt = Callable[[Tensor, Tensor, Tensor], None]
# A layer's number of outputs, and any LoRA factors: B of [outputs, rank] and A of [rank, inputs].
AdaptedLayer = tuple[int, tuple[Tensor, Tensor] | None]


class Attention(Protocol):
    def __call__(
        self, layer: int, qkv: Tensor, window: int = 0, sinks: Tensor | None = None
    ) -> Tensor:
        """Maps queries, keys and values [tokens, all heads, width] to [tokens, heads * width].

        With a `window`, a token sees only so many, itself among them. `sinks` has one a head.
        """


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        return qkv.split_with_sizes([self.queries, self.keys, self.keys], 1)


class Prefill(NamedTuple):
    prefix: Tensor
    suffix: Tensor
    #: How many of the suffix's last positions are to be computed.
    new: int


def leader_rows(source_of: Sequence[int]) -> dict[int, int]:
    """Maps each computed token to the one row that attends for all the rows that share it."""
    return {source: row for row, source in enumerate(source_of)}


@dataclass(frozen=True)
class LowRank:
    """A LoRA `Adapt` with factors [inputs, rank] and [rank, outputs]. `places` may be a mask."""

    down: Tensor
    up: Tensor

    def __call__(self, y: Tensor, x: Tensor, places: Tensor) -> None:
        if places.dtype == torch.bool:  # Multiplying by the mask would spread an adapter's NaN.
            torch.where(places[:, None], y.addmm(x @ self.down, self.up), y, out=y)
        elif len(places) == len(x):
            y.addmm_(x @ self.down, self.up)
        else:
            y.index_add_(0, places, x[places] @ self.down @ self.up)


class Operations:
    name = "torch's operations"
    #: Without it, a row's whole context has to be in its suffix.
    reads_prefixes = False

    def __init__(self, heads: Heads) -> None:
        self.heads = heads

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weight, epsilon)

    def swiglu(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        return functional.silu(gate).mul_(up)

    def rope(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None = None, epsilon: float = 0
    ) -> None:
        """Applies RoPE to the queries and keys in place, after any norm of each head."""
        qk = self._normed_heads(qkv, norm, epsilon)
        torch.addcmul(qk * cos, qk.roll(self.heads.width // 2, -1), sin, out=qk)

    def _normed_heads(self, qkv: Tensor, norm: Tensor | None, epsilon: float) -> Tensor:
        qk = qkv[:, : -self.heads.keys]
        if norm is not None:
            torch.mul(functional.rms_norm(qk, qk.shape[-1:], None, epsilon), norm, out=qk)
        return qk

    def delta_step(
        self, matrices: Tensor, both: Tensor, value: Tensor, decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Decays each matrix, moves what it recalls for the key towards the value, and returns
        what it then gives for the query. `both` is [matrices, key and query, width], in float32."""
        key, query = both.unbind(1)
        recalled, output = torch.bmm(both, matrices.mul_(decay[:, None, None])).unbind(1)
        change = (value - recalled).mul_(beta[:, None])
        matrices.addcmul_(key[:, :, None], change[:, None])
        return output.addcmul((key * query).sum(1, keepdim=True), change)

    def for_adapter(self, layers: Sequence[AdaptedLayer], scale: float, like: Tensor) -> Adapt:
        """Returns the `Adapt` for layers that are computed as one. At least one is adapted."""
        down = torch.cat([factors[1] for _, factors in layers if factors]).mul_(scale)
        ups = (factors[0] if factors else down.new_empty(width, 0) for width, factors in layers)
        return LowRank(*(x.T.to(like).contiguous() for x in (down, torch.block_diag(*ups))))

    def for_step(
        self,
        suffixes: KVCache,
        prefixes: KVCache,
        prefix_of: Sequence[int],
        source_of: Sequence[int],
    ) -> Attention:
        """Returns a decoding step's attention, which writes each row's new token to its suffix."""
        count, device = len(source_of), suffixes.tensor.device
        every_row, ends, sources, leaders = (
            to_device(places, device)
            for places in (
                range(count),
                suffixes.lengths,
                source_of,
                [*leader_rows(source_of).values()],
            )
        )
        mask_for = cache(suffixes.step_mask)

        def attend(layer: int, qkv: Tensor, window: int = 0, sinks: Tensor | None = None) -> Tensor:
            mask = mask_for(window)
            queries, *new = self.heads.split(qkv if len(qkv) == count else qkv[sources])
            cached = suffixes.tensor[2 * layer : 2 * layer + 2, :count, :, : mask.shape[-1]]
            keys, values = cached
            keys[every_row, :, ends], values[every_row, :, ends] = new
            # The heads that share a key head pose as positions, so that it is read once.
            grouped = queries.unflatten(1, (self.heads.keys, -1))
            of_heads = None if sinks is None else sinks.view(self.heads.keys, -1, 1)
            output = _attend(grouped, keys, values, mask, of_heads).flatten(1)
            return output if len(qkv) == count else output[leaders]

        return attend

    def for_prefill(self, prefills: Sequence[Prefill]) -> Attention:
        """Returns the attention for a prefill, whose new tokens are packed end to end."""
        counts = [prefill.new for prefill in prefills]

        @cache
        def masks_for(window: int, is_needed: bool) -> list[Tensor | None]:
            return [_prefill_mask(prefill, window, is_needed) for prefill in prefills]

        def attend(layer: int, qkv: Tensor, window: int = 0, sinks: Tensor | None = None) -> Tensor:
            outputs, own = [], slice(2 * layer, 2 * layer + 2)
            masks = masks_for(window, sinks is not None)
            of_heads = None if sinks is None else sinks.view(self.heads.keys, -1, 1, 1)
            parts = (x.transpose(0, 1).split(counts, 1) for x in self.heads.split(qkv))
            for (prefix, suffix, count), mask, q, k, v in zip(prefills, masks, *parts, strict=True):
                context = suffix[own]
                context[0, :, -count:], context[1, :, -count:] = k, v
                if prefix.shape[2]:
                    context = torch.cat([prefix[own], context], 2)
                # Key heads pose as the batch. With `enable_gqa` and a mask, a GPU would take the
                # kernel whose memory grows with the square of the length.
                queries = q.unflatten(0, (self.heads.keys, -1))
                keys, values = context[:, :, None].expand(-1, *queries.shape[:2], -1, -1)
                output = _attend(queries, keys, values, mask, of_heads)
                outputs.append(output.permute(2, 0, 1, 3).flatten(1))
            return torch.cat(outputs)

        return attend


def _prefill_mask(prefill: Prefill, window: int, is_needed: bool) -> Tensor | None:
    """Returns None where the kernel's own causal mask will do."""
    prefix, suffix, count = prefill
    before = prefix.shape[2] + suffix.shape[2] - count
    if not (before or is_needed or 0 < window < count):
        return None
    hidden = suffix.new_full((count, before + count), -torch.inf)
    if not window:
        return hidden.triu_(before + 1)
    return hidden.triu(before + 1).add_(hidden.tril_(before - window))


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, sinks: Tensor | None
) -> Tensor:
    width = keys.shape[-1]
    if sinks is not None:
        assert mask is not None
        queries, keys, values, mask = with_sinks(queries, keys, values, mask, sinks, width**-0.5)
    return functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=width**-0.5
    )[..., :width]
