"""These run between a layer's matmuls. Each keeps at most one activation for its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from groupmesh.models.native import avx2


class RMSNorm(torch.autograd.Function):
    """Applies RMSNorm with a frozen weight."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        factor = (length.square_() / x.shape[-1]).add_(epsilon).rsqrt_()
        unit: Tensor = (wide * factor).to(x.dtype)
        context.save_for_backward(unit, factor, weight)
        return unit * weight

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        unit, factor, weight = context.saved_tensors
        d_unit = dy * weight
        along = (d_unit * unit).mean(-1, keepdim=True)
        return d_unit.addcmul_(unit, along, value=-1).mul_(factor.to(dy.dtype)), None, None


class RoPE(torch.autograd.Function):
    """Applies the rotary position embedding. The first half of `sin` is negated."""

    @staticmethod
    def forward(context: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        return (dy * sin).roll(dy.shape[-1] // 2, -1).addcmul_(dy, cos), None, None


class SwiGLU(torch.autograd.Function):
    """Applies SwiGLU to the two halves of its input."""

    @staticmethod
    def forward(context: Any, both: Tensor) -> Tensor:
        context.save_for_backward(both)
        if avx2.suits(both):
            return avx2.swiglu(both)
        gate, up = both.chunk(2, -1)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        (both,) = context.saved_tensors
        if avx2.suits(both):
            return avx2.swiglu(both, dy)
        d_both = torch.empty_like(both)
        (gate, up), (d_gate, d_up) = both.chunk(2, -1), d_both.chunk(2, -1)
        torch.mul(dy, silu(gate), out=d_up)
        torch.ops.aten.silu_backward(dy * up, gate, grad_input=d_gate)
        return d_both
