"""Lays branches end to end, each prompt once, and attends as if every one stood alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from groupmesh_trainer.episodes import Branch

PACKED_ATTENTION = "groupmesh_packed"


@dataclass(frozen=True)
class _Block:
    """Stretches of the pack that attend in one batched call. Only here is anything padded."""

    queries: Tensor  # [stretches, longest]: places in the pack
    keys: Tensor  # [stretches, longest with its prompt]
    mask: Tensor  # [stretches, 1, queries, keys]
    real: Tensor  # Which of the flattened queries are not padding.

    @classmethod
    def of(cls, stretches: Sequence[tuple[range, range]], device: torch.device) -> "_Block":
        """Each stretch is what it sees before itself, and then itself."""
        spans = [[prior.start, len(prior), own.start, len(own)] for prior, own in stretches]
        prior_start, prior, start, length = torch.tensor(spans, device=device).T[..., None]
        query = torch.arange(max(len(own) for _, own in stretches), device=device)
        key = torch.arange(max(len(prior) + len(own) for prior, own in stretches), device=device)
        last = start + length - 1
        return cls(
            queries=(start + query).minimum(last),
            keys=torch.where(key < prior, prior_start + key, start + key - prior).minimum(last),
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
    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        tokens: list[int] = []
        positions: list[int] = []

        def place(ids: Sequence[int], first_position: int) -> range:
            tokens.extend(ids)
            positions.extend(range(first_position, first_position + len(ids)))
            return range(len(tokens) - len(ids), len(tokens))

        prompts = {prompt: place(prompt, 0) for prompt in dict.fromkeys(b.prompt for b in branches)}
        tails, predictors = [], []
        for branch in branches:
            prompt = prompts[branch.prompt]
            if tail := place(branch.tokens[:-1], len(prompt)):
                tails.append((prompt, tail))
            predictors += [tail[index - 1] if index else prompt[-1] for index in branch.sampled]

        self.tokens = torch.tensor([tokens], device=device)
        self.positions = torch.tensor([positions], device=device)
        #: For each sampled token, the place whose output predicts it.
        self.predictors = torch.tensor(predictors, device=device)
        heads = [(range(0), prompt) for prompt in prompts.values()]
        self.blocks = [_Block.of(run, device) for part in (heads, tails) for run in _alike(part)]


def _alike(stretches: list[tuple[range, range]]) -> list[list[tuple[range, range]]]:
    """Consecutive runs in which padding at most doubles the work, unless it is small anyway."""
    runs: list[list[tuple[range, range]]] = []
    work = queries = keys = 0
    for prior, own in stretches:
        sees = len(prior) + len(own)
        work, queries, keys = work + len(own) * sees, max(queries, len(own)), max(keys, sees)
        if not runs or (len(runs[-1]) + 1) * queries * keys > max(2 * work, 2**16):
            runs.append([])
            work, queries, keys = len(own) * sees, len(own), sees
        runs[-1].append((prior, own))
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
