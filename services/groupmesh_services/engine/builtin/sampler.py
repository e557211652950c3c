"""Draws one token for each row of logits."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from groupmesh.models.nucleus import outside_nucleus

_BLOCK = 256


class Draws(Protocol):
    temperature: float
    top_p: float
    random: np.random.Generator


def sample(logits: Tensor, rows: Sequence[Draws]) -> tuple[list[int], list[float]]:
    """Tokens, and their logprobs under the distribution that each was drawn from."""
    scaled = logits.to(torch.float32, copy=True)
    if any(row.temperature not in (0, 1) for row in rows):
        scaled /= scaled.new_tensor([row.temperature or 1 for row in rows])[:, None]
    if cut := [i for i, row in enumerate(rows) if row.top_p < 1 and row.temperature]:
        outside = outside_nucleus(scaled[cut], scaled.new_tensor([rows[i].top_p for i in cut]))
        scaled[cut] = scaled[cut].masked_fill_(outside, -torch.inf)
    tokens, probabilities = _race(scaled.softmax(-1), rows)
    return tokens.tolist(), probabilities.log().tolist()


def _race(probabilities: Tensor, rows: Sequence[Draws]) -> tuple[Tensor, Tensor]:
    """An exponential race for a block of the vocabulary, then another inside that block.

    One race over everything needs a random number for every token, which is slow on a CPU.
    Inverting the cumulative distribution is cheap, but rounding in one token then moves the edges
    of all later ones, so batching would change what a seed draws.
    """
    if spare := -probabilities.shape[1] % _BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, spare))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    count = blocks.shape[1]
    draws = np.stack([row.random.standard_exponential(count + _BLOCK) for row in rows])
    clocks = torch.from_numpy(draws).to(blocks).clamp_(min=1e-30)
    weights = blocks.sum(-1)
    if greedy := [i for i, row in enumerate(rows) if row.temperature == 0]:
        weights[greedy] = blocks[greedy].amax(-1)
        clocks[greedy] = 1
    block = (weights / clocks[:, :count]).argmax(-1)
    every_row = torch.arange(len(rows), device=blocks.device)
    inside = (blocks[every_row, block] / clocks[:, count:]).argmax(-1)
    return block * _BLOCK + inside, blocks[every_row, block, inside]
