"""These run between a layer's matmuls. Each keeps at most one activation for its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from groupmesh.models.native import pointwise


def normed(x: Tensor, norm: Any) -> Tensor:
    """Applies an RMSNorm module whose weight is frozen."""
    if pointwise.suits(x, norm.weight):
        y: Tensor = _CompiledNorm.apply(x, norm.weight, norm.variance_epsilon)
        return y
    return rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


class _CompiledNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        context.save_for_backward(x, weight)
        context.epsilon = epsilon
        return pointwise.rms_norm(x, weight, epsilon)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        x, weight = context.saved_tensors
        return pointwise.rms_norm(x, weight, context.epsilon, dy), None, None


class RoPE(torch.autograd.Function):
    """Applies the rotary position embedding. The first half of `sin` is negated."""

    @staticmethod
    def forward(context: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        if pointwise.suits(x, cos, sin):
            return pointwise.rope(x, cos, sin)
        return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        if pointwise.suits(dy, cos, sin):
            return pointwise.rope(dy, cos, sin, backward=True), None, None
        return (dy * sin).roll(dy.shape[-1] // 2, -1).addcmul_(dy, cos), None, None


class SwiGLU(torch.autograd.Function):
    """Applies SwiGLU to the two halves of its input."""

    @staticmethod
    def forward(context: Any, both: Tensor) -> Tensor:
        context.save_for_backward(both)
        if pointwise.suits(both):
            return pointwise.swiglu(both)
        gate, up = both.chunk(2, -1)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        (both,) = context.saved_tensors
        if pointwise.suits(both):
            return pointwise.swiglu(both, dy)
        d_both = torch.empty_like(both)
        (gate, up), (d_gate, d_up) = both.chunk(2, -1), d_both.chunk(2, -1)
        torch.mul(dy, silu(gate), out=d_up)
        torch.ops.aten.silu_backward(dy * up, gate, grad_input=d_gate)
        return d_both
