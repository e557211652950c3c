"""Attention sinks, for kernels that know of none.

A sink is a head's learnt score for a key whose value is zero. So one such key is put first, with a
1 in a further lane, and each query holds its head's sink in that lane.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

# Kernels take widths in multiples of this.
_LANES = 8


def with_sinks(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Takes states of [..., positions, width], an additive mask, and sinks that broadcast to one
    lane of the queries. The caller drops the further lanes of the attention's output."""
    width, lane = keys.shape[-1], (sinks / scale).to(queries.dtype).expand_as(queries[..., :1])
    queries = torch.cat([queries, pad(lane, (0, _LANES - 1))], -1)
    keys, values = (pad(states, (0, _LANES, 1, 0)) for states in (keys, values))
    keys[..., 0, width] = 1
    return queries, keys, values, pad(mask, (1, 0))
