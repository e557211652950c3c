"""Attention over cached keys and values: for one new token in each row, and for a prefill."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from groupmesh_services.engine.builtin.decoder import Attention
from groupmesh_services.engine.builtin.slots import Slots


def _with_totals(queries: Tensor, cached: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """On a CPU. It also gives each query's log-sum-exp, to join two parts of a context with."""
    keys, values = cached[:, 0::2], cached[:, 1::2]
    if queries.dtype != torch.float32:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, totals = flash(queries, keys, values, attn_mask=mask)
        return output, totals
    # For so few queries, that kernel's threads contend, and it takes two to four times as long.
    scores = torch.add(mask, queries @ keys.mT, alpha=queries.shape[-1] ** -0.5)
    weights = scores.softmax(-1)
    return weights @ values, scores.amax(-1) - weights.amax(-1).log()


def for_step(tails: Slots, stems: Slots, stem_of: Sequence[int]) -> Attention:
    """Each row sees its stem and then its tail. A stem is read once for all rows that share it."""
    count, device = len(tails.lengths), tails.tensor.device
    every_row = torch.arange(count, device=device)
    ends = torch.tensor(tails.lengths, device=device)
    tail_mask, kv_heads = tails.mask(extra=1), tails.tensor.shape[2] // 2

    def own(layer: int, queries: Tensor, keys_values: Tensor) -> tuple[Tensor, Tensor]:
        tails.tensor[layer][every_row, :, ends] = keys_values
        cached = tails.tensor[layer, :count, :, : tail_mask.shape[-1]]
        # The heads that share a key head pose as positions, so that it is read once.
        return queries.unflatten(1, (kv_heads, -1)), cached

    def without_stems(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        grouped, cached = own(layer, queries, keys_values)
        keys, values = cached[:, 0::2], cached[:, 1::2]
        return scaled_dot_product_attention(grouped, keys, values, tail_mask).flatten(1)

    if not stems.lengths:
        return without_stems

    members: list[list[int]] = [[] for _ in stems.lengths]
    for row, stem in enumerate(stem_of):
        members[stem].append(row)
    most = max(map(len, members))
    seats = torch.tensor([rows + rows[:1] * (most - len(rows)) for rows in members], device=device)
    stem_index = torch.tensor(stem_of, device=device)
    seat_index = torch.tensor(
        [members[s].index(row) for row, s in enumerate(stem_of)], device=device
    )
    stem_mask = stems.mask()

    def attend(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        grouped, cached = own(layer, queries, keys_values)
        near, near_total = _with_totals(grouped, cached, tail_mask)
        cached = stems.tensor[layer, : len(members), :, : stem_mask.shape[-1]]
        together = grouped[seats].transpose(1, 2).flatten(2, 3)
        far, far_total = (
            part.unflatten(2, (most, -1))[stem_index, :, seat_index]
            for part in _with_totals(together, cached, stem_mask)
        )
        share = torch.sigmoid(far_total - near_total)[..., None]
        return torch.lerp(near.float(), far.float(), share).to(near.dtype).flatten(1)

    return attend


def for_copies(attend: Attention, firsts: Tensor, copies: Tensor) -> Attention:
    """For the distinct rows among those of `attend`, each of which still fills its own tail."""
    return lambda layer, queries, keys_values: attend(
        layer, queries.index_select(0, copies), keys_values.index_select(0, copies)
    ).index_select(0, firsts)


def for_prefill(pasts: Sequence[Sequence[Tensor]], computed: Sequence[Tensor]) -> Attention:
    """Stretches lie end to end. Each follows the pieces of its past, and goes into `computed`."""
    lengths = [stretch.shape[2] for stretch in computed]
    masks = []
    for past, length, stretch in zip(pasts, lengths, computed, strict=True):
        before = sum(piece.shape[2] for piece in past)
        mask = (
            stretch.new_full((length, before + length), -torch.inf).triu_(before + 1)
            if before
            else None
        )
        masks.append(mask)

    def attend(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        outputs = []
        parts = queries.split(lengths), keys_values.split(lengths)
        for past, stretch, mask, q, kv in zip(pasts, computed, masks, *parts, strict=True):
            stretch[layer] = kv.transpose(0, 1)
            seen = torch.cat([piece[layer] for piece in (*past, stretch)], 1)
            keys, values = seen[None, 0::2], seen[None, 1::2]
            output = scaled_dot_product_attention(
                q.transpose(0, 1)[None], keys, values, mask, is_causal=mask is None, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    return attend
