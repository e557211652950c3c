"""Runs frozen linear layers that share an input as one matmul, and their adapters as two more."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from groupmesh.models.matmul import Matmul, matmul, thin_product
from groupmesh.models.native import avx


class Projection:
    def __init__(self, *layers: Any) -> None:
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        edges = pairwise(accumulate((len(base.weight) for base in bases), initial=0))
        slices = [slice(*edge) for edge in edges]
        self._matrix = bases[0].weight.data
        if len(bases) > 1 and _are_joined([base.weight.data for base in bases]):
            self._matrix = self._matrix.as_strided(
                (slices[-1].stop, self._matrix.shape[1]), self._matrix.stride()
            )
        elif len(bases) > 1:
            self._matrix = torch.cat([base.weight.data for base in bases])
            for base, rows in zip(bases, slices, strict=True):
                base.weight.data = self._matrix[rows]  # So that it is not held twice.
        biases = [base.bias.data for base in bases if base.bias is not None]
        self._bias = torch.cat(biases) if biases else None
        adapted = [n for n, layer in enumerate(layers) if layer is not bases[n]]
        self._adapted, self._slices = [layers[n] for n in adapted], [slices[n] for n in adapted]
        self._factors = [
            getattr(layer, factor)["default"].weight
            for factor in ("lora_A", "lora_B")
            for layer in self._adapted
        ]

    def __call__(self, x: Tensor) -> Tensor:
        scale = self._adapted[0].scaling["default"] if self._adapted else 0
        factors = self._factors if scale else ()
        y: Tensor = _LoraMatmul.apply(x, self._matrix, self._bias, self._slices, scale, *factors)
        return y


def _are_joined(matrices: Sequence[Tensor]) -> bool:
    """Tells if they lie end to end already, as in a base model that several adapters share."""
    return all(
        a.untyped_storage() is b.untyped_storage()
        and a.is_contiguous()
        and b.storage_offset() == a.storage_offset() + a.numel()
        for a, b in pairwise(matrices)
    )


def frozen_matmul(matrix: Tensor, bias: Tensor | None) -> Matmul:
    return lambda x: _LoraMatmul.apply(x.to(matrix.dtype), matrix, bias, (), 0)


class _LoraMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        slices: Sequence[slice],
        scale: float,
        *factors: Tensor,
    ) -> Tensor:
        context.matrix, context.slices, context.scale = matrix, slices, scale
        y = matmul(x, matrix, bias)
        if not factors:
            return y
        down = torch.cat(factors[: len(slices)]).to(x.dtype)
        low, ups = matmul(x, down).mul_(scale), factors[len(slices) :]
        # With our kernel a call costs less than the zeros between the adapters' blocks.
        context.is_joined = not avx.suits(x)
        if context.is_joined:
            joined = x.new_zeros(len(matrix), len(down))
            for block, factor in zip(_blocks(joined, slices), ups, strict=True):
                block.copy_(factor)
            ups = (joined,)
        ups = tuple(up.to(x.dtype) for up in ups)
        context.columns = [slice(None)] if context.is_joined else slices
        for columns, part, up in zip(context.columns, low.chunk(len(ups), 1), ups, strict=True):
            thin_product(part, up.T, y[:, columns])
        context.save_for_backward(x, down, low, *ups)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = matmul(dy, context.matrix.T) if context.needs_input_grad[0] else None
        if not (saved := context.saved_tensors):
            return dx, None, None, None, None
        x, down, low, *ups = saved
        d_lows, d_ups = [], []
        for columns, part, up in zip(context.columns, low.chunk(len(ups), 1), ups, strict=True):
            d_lows.append(matmul(dy[:, columns], up.T))
            d_ups.append(thin_product(part.T, dy[:, columns]).T.float())
        d_low = (torch.cat(d_lows, 1) if len(ups) > 1 else d_lows[0]).mul_(context.scale)
        if dx is not None:
            thin_product(d_low, down, dx)
        d_downs = thin_product(d_low.T, x).float().chunk(len(context.slices))
        if context.is_joined:
            d_ups = _blocks(d_ups[0], context.slices)
        return dx, None, None, None, None, *d_downs, *d_ups


def _blocks(up: Tensor, slices: Sequence[slice]) -> list[Tensor]:
    """Returns each adapter's block of the second factor, the rest of which is zero."""
    return [columns[rows] for columns, rows in zip(up.chunk(len(slices), 1), slices, strict=True)]
