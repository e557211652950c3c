"""Lays branches end to end, each common prefix once, and attends as if every one stood alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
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


@dataclass(frozen=True)
class _Ragged:
    """All stretches in one call of FlashAttention, with no padding and no mask. Its causal rule
    lines each stretch's last query up with its last key."""

    keys: Tensor  # The places that each sees, end to end.
    query_ends: Tensor
    key_ends: Tensor
    longest: tuple[int, int]

    @classmethod
    def of(cls, stretches: Sequence[_Stretch], device: torch.device) -> "_Ragged":
        lengths = [s.length for s in stretches], [len(s.sees) for s in stretches]
        query_ends, key_ends = (
            torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device)
            for each in lengths
        )
        keys = torch.tensor([place for s in stretches for place in s.sees], device=device)
        return cls(keys, query_ends, key_ends, (max(lengths[0]), max(lengths[1])))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *, scale: float) -> Tensor:
        output = varlen_attn(
            query,
            key.index_select(0, self.keys),
            value.index_select(0, self.keys),
            self.query_ends,
            self.key_ends,
            *self.longest,
            scale=scale,
            window_size=(-1, 0),
            enable_gqa=True,
        )
        assert isinstance(output, Tensor)
        return output


def _has_flash(states: Tensor) -> bool:
    if not states.is_cuda or states.dtype == torch.float32 or states.shape[-1] % 8:
        return False
    return torch.cuda.get_device_capability(states.device) >= (8, 0)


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
        self._stretches, self._device = stretches, device

    @cached_property
    def blocks(self) -> list[_Block]:
        return [_Block.of(run, self._device) for run in _alike(self._stretches)]

    @cached_property
    def ragged(self) -> _Ragged:
        return _Ragged.of(self._stretches, self._device)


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
        parts = [pack.ragged] if _has_flash(states[2]) else pack.blocks
        output = torch.cat([part.attend(*states, scale=scaling) for part in parts])
    return output[None].to(value.dtype), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
