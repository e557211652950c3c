"""Computes a pack's attention in float32, in C. It pads nothing, and keeps no scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from groupmesh.models.native import avx
from groupmesh_trainer.model.attention import TokenSpan

# A block has about so many queries, over the heads that share a key head.
_ROWS = 96


class CompiledAttention:
    def __init__(self, spans: Sequence[TokenSpan], sharing: int, window: int = 0) -> None:
        blocks, start, most = [], 0, max(_ROWS // sharing, 1)
        for context, length in spans:
            for first in range(len(context) - length, len(context), most):
                end = min(first + most, len(context))
                unseen = max(first + 1 - window, 0) if window else 0
                blocks.append((start + unseen, end - unseen, end - first))
            start += len(context)
        # Threads add their gradients in turn, so neighbours should take equally long.
        blocks.sort(key=lambda block: -block[1] * block[2])
        self._blocks, self._window = torch.tensor(blocks), window
        self._indices = torch.tensor([index for span in spans for index in span.context])
        self._keys, self._rows = max(block[1] for block in blocks), most * sharing
        self._tokens, self._sharing = sum(span.length for span in spans), sharing
        assert int(self._indices.max()) < self._tokens

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        assert sinks is None
        output: Tensor = _Attend.apply(self, query, key, value, scale)
        return output

    def compute(self, given: Sequence[Tensor], scale: float, d_out: Tensor | None) -> list[Tensor]:
        """Returns the output, or with `d_out` the gradients of the queries, keys and values."""
        query, key, value = given
        tokens, key_heads, width = key.shape
        assert query.shape == (tokens, key_heads * self._sharing, width)
        assert value.shape == key.shape and tokens == self._tokens
        assert all(
            x is None or (x.dtype == key.dtype and x.is_contiguous()) for x in (*given, d_out)
        )
        results = [torch.empty_like(query)]
        if d_out is not None:
            results += [torch.zeros_like(x, dtype=torch.float32) for x in (key, value)]
        tensors = [*results, *([None] * 3 if d_out is None else [d_out]), *given]
        room = 2 * ((self._rows + self._keys) * width + self._rows * self._keys)
        scratch = query.new_empty(torch.get_num_threads(), room, dtype=torch.float32)
        avx.library("attention", key.dtype).attend(
            *(x if x is None else x.data_ptr() for x in tensors),
            *(x.data_ptr() for x in (self._blocks, self._indices, scratch)),
            *(*scratch.shape, len(self._blocks), key_heads, self._sharing, width),
            *(self._window, scale),
        )
        return [x.to(key.dtype) for x in results]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        plan: CompiledAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
    ) -> Tensor:
        context.plan, context.scale = plan, scale
        context.save_for_backward(query, key, value)
        return plan.compute((query, key, value), scale, None)[0]

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        given = context.saved_tensors
        return None, *context.plan.compute(given, context.scale, d_out.contiguous()), None
