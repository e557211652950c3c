"""Lays branches end to end, each common prefix once, and attends as if every one stood alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from groupmesh.vision.patches import Token
from groupmesh.vision.sight import Seen, positions
from groupmesh_trainer.episodes import Branch
from groupmesh_trainer.prefix_tree import PrefixTree

PACKED_ATTENTION = "groupmesh_packed"


class _Stretch(NamedTuple):
    """The end of a branch, from where it parts with all earlier ones."""

    sees: list[int]  # The places of the whole branch.
    length: int


@dataclass(frozen=True)
class _Block:
    """Stretches of the pack that attend in one batched call. Only here is anything padded."""

    queries: Tensor  # [stretches, longest]: places in the pack
    keys: Tensor  # [stretches, longest with its prompt]
    mask: Tensor  # [stretches, 1, queries, keys]
    real: Tensor  # Which of the flattened queries are not padding.

    @classmethod
    def of(cls, stretches: Sequence["_Stretch"], device: torch.device) -> "_Block":
        longest, most_seen = (max(s.length for s in stretches), max(len(s.sees) for s in stretches))
        keys = [s.sees + s.sees[-1:] * (most_seen - len(s.sees)) for s in stretches]
        spans = [[len(s.sees) - s.length, s.length, s.sees[-1]] for s in stretches]
        prior, length, last = torch.tensor(spans, device=device).T[..., None]
        query, key = torch.arange(longest, device=device), torch.arange(most_seen, device=device)
        return cls(
            queries=(last - length + 1 + query).minimum(last),
            keys=torch.tensor(keys, device=device),
            mask=(key <= (prior + query)[..., None])[:, None],
            real=(query < length).flatten().nonzero()[:, 0],
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *, scale: float) -> Tensor:
        """From and to [tokens, heads, width]."""

        def gather(states: Tensor, places: Tensor) -> Tensor:
            rows = states.index_select(0, places.flatten())
            return torch.unflatten(rows, 0, places.shape).transpose(1, 2)

        output = scaled_dot_product_attention(
            gather(query, self.queries),
            gather(key, self.keys),
            gather(value, self.keys),
            self.mask,
            scale=scale,
            enable_gqa=True,
        )
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.real)


class Pack:
    def __init__(
        self, branches: Sequence[Branch], device: torch.device, seen: Seen, axes: int
    ) -> None:
        tree = PrefixTree()
        tokens: list[Token] = []
        placed = []
        stretches, predictors = [], []
        # Prompts first, since they are alike in length, as are the answers that follow.
        prompts = [Branch(prompt, (), ()) for prompt in dict.fromkeys(b.prompt for b in branches)]
        for branch in (*prompts, *branches):
            places = tree.add(branch)
            if new := len(tree) - len(tokens):
                read = branch.prompt + branch.tokens[:-1]
                tokens += read[-new:]
                placed.append(positions(read, seen, axes)[:, -new:])
                stretches.append(_Stretch(places, new))
            predictors += [places[len(branch.prompt) - 1 + index] for index in branch.sampled]

        self.tokens = tokens
        #: [axes, tokens]
        self.positions = torch.cat(placed, 1).to(device)
        #: For each sampled token, the place whose output predicts it.
        self.predictors = torch.tensor(predictors, device=device)
        self.blocks = [_Block.of(run, device) for run in _alike(stretches)]


def _alike(stretches: list[_Stretch]) -> list[list[_Stretch]]:
    """Consecutive runs in which padding adds at most half to the work, unless it is small."""
    runs: list[list[_Stretch]] = []
    work = queries = keys = 0
    for stretch in stretches:
        own, sees = stretch.length, len(stretch.sees)
        work, queries, keys = work + own * sees, max(queries, own), max(keys, sees)
        if not runs or (len(runs[-1]) + 1) * queries * keys > max(1.5 * work, 2**14):
            runs.append([])
            work, queries, keys = own * sees, own, sees
        runs[-1].append(stretch)
    return runs


def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    pack: Pack,
    **unused: Any,
) -> tuple[Tensor, None]:
    # On a CPU, attention's backward pass is several times slower in bfloat16 than in float32.
    dtype = torch.float32 if value.is_cpu else value.dtype
    states = [x[0].transpose(0, 1).to(dtype) for x in (query, key, value)]
    with torch.autocast(value.device.type, enabled=False):
        output = torch.cat([block.attend(*states, scale=scaling) for block in pack.blocks])
    return output[None].to(value.dtype), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
