"""Draws one token for each row of logits."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from groupmesh.models.cuda import to_device
from groupmesh.models.nucleus import outside_nucleus, outside_top_k
from groupmesh.models.token_masks import logit_bias, stack_masks
from groupmesh.protocol.sampling import IMPOSSIBLE
from groupmesh.vision.patches import Token

_BLOCK = 256


class Draws(Protocol):
    temperature: float
    top_p: float
    top_k: int
    top_logprobs: int
    random: np.random.Generator
    #: The tokens that its grammar allows next, if it has one.
    mask: bytes | None


class Draw(NamedTuple):
    token: int
    #: It is under the distribution that the token was drawn from, as are `top_logprobs`.
    logprob: float
    top_token_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()


def sample(logits: Tensor, rows: Sequence[Draws]) -> list[Draw]:
    """Draws for each row. It waits for a GPU once, at its end, and for top-p once more."""
    scaled, device = logits.to(torch.float32, copy=True), logits.device
    if any(masks := [row.mask for row in rows]):
        scaled += logit_bias(stack_masks(masks, scaled.shape[1], device), scaled.shape[1])
    if any(row.temperature not in (0, 1) for row in rows):
        scaled /= to_device([[float(row.temperature or 1)] for row in rows], device)
    for top_k in {row.top_k for row in rows} - {0}:
        if cut := [i for i, row in enumerate(rows) if row.top_k == top_k and row.temperature]:
            whole = scaled[places := to_device(cut, device)]
            scaled[places] = whole.masked_fill_(outside_top_k(whole, top_k), -torch.inf)
    if cut := [i for i, row in enumerate(rows) if row.top_p < 1 and row.temperature]:
        places, top_p = to_device(cut, device), to_device([rows[i].top_p for i in cut], device)
        whole = scaled[places]
        scaled[places] = whole.masked_fill_(outside_nucleus(whole, top_p), -torch.inf)
    probabilities = scaled.softmax(-1)
    tokens, chances = (column[:, None] for column in _race(probabilities, rows))
    logprobs = chances.log()
    if most := max(row.top_logprobs for row in rows):
        top = probabilities.topk(most)
        tokens = torch.cat([tokens, top.indices], 1)
        logprobs = torch.cat([logprobs, top.values.log().clamp_(min=IMPOSSIBLE)], 1)
    ids, values = torch.stack([tokens.double(), logprobs.double()]).tolist()
    return [
        Draw(int(i[0]), v[0], list(map(int, i[1:][: row.top_logprobs])), v[1:][: row.top_logprobs])
        for row, i, v in zip(rows, ids, values, strict=True)
    ]


def log_probs_of(logits: Tensor, tokens: Sequence[Token]) -> Tensor:
    """Returns the model's own logprob of one token for each row."""
    chosen = to_device(list(tokens), logits.device)[:, None]
    return logits.float().log_softmax(-1).gather(1, chosen)[:, 0]


def _race(probabilities: Tensor, rows: Sequence[Draws]) -> tuple[Tensor, Tensor]:
    """Draws a block of the vocabulary by an exponential race, then a token inside that block.

    One race over everything needs a random number for every token, which is slow on a CPU.
    Inverting the cumulative distribution is cheap, but rounding in one token then moves the edges
    of all later ones, so batching would change what a seed draws.
    """
    if spare := -probabilities.shape[1] % _BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, spare))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    count = blocks.shape[1]
    draws = np.stack([row.random.standard_exponential(count + _BLOCK) for row in rows])
    greedy = [i for i, row in enumerate(rows) if row.temperature == 0]
    draws[greedy] = 1
    clocks = to_device(draws.astype(np.float32), blocks.device).clamp_(min=1e-30)
    weights = blocks.sum(-1)
    if greedy:
        places = to_device(greedy, blocks.device)
        weights[places] = blocks[places].amax(-1)
    block = (weights / clocks[:, :count]).argmax(-1)
    every_row = torch.arange(len(rows), device=blocks.device)
    inside = (blocks[every_row, block] / clocks[:, count:]).argmax(-1)
    return block * _BLOCK + inside, blocks[every_row, block, inside]
