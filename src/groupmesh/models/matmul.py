"""Multiplies rows by a fixed matrix, in the fastest way that this hardware has."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from groupmesh.models.native import avx

Matmul = Callable[[Tensor], Tensor]
# Half of float16's smallest step, which only weights that are next to 0 lose.
_UNDERFLOW = 2.0**-25


def matmul(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Applies a linear layer to many rows, with no gradient. For float32 it avoids torch's
    default, MKL, which has as little as half of oneDNN's speed on AMD's processors."""
    if avx.suits(matrix):
        return avx.product(x, matrix.T, None if bias is None else bias.repeat(len(x), 1))
    if matrix.dtype == torch.float32 and _suits_onednn(matrix):
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
        return y
    return functional.linear(x, matrix, bias)


def thin_product(x: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """Returns x @ b, or adds that to `onto`, where one of the three sizes is an adapter's rank."""
    if avx.suits(x):
        return avx.product(x, b, onto)
    return x @ b if onto is None else onto.addmm_(x, b)


def packed_matmul(matrix: Tensor, bias: Tensor | None) -> Matmul:
    """Returns a matmul for a few rows. On a CPU it packs the matrix once, and not in each call."""
    if avx.suits(matrix) and (narrow := avx.narrow_matmul(matrix, bias)):
        return narrow
    if _fits_halves(matrix):
        with warnings.catch_warnings(action="ignore"):
            halves = torch.ops.quantized.linear_prepack_fp16(matrix, bias)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, halves)
    if _suits_onednn(matrix):
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix, 32)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return partial(functional.linear, weight=matrix, bias=bias)


def _fits_halves(matrix: Tensor) -> bool:
    """Returns whether FBGEMM can keep this float32 matrix in 16 bits, as most checkpoints were
    saved. It computes in float32, which gives the same result from half of the memory traffic."""
    has_kernel = matrix.is_cpu and torch.backends.quantized.engine in ("x86", "fbgemm")
    if not has_kernel or matrix.dtype != torch.float32:
        return False
    if not torch.cpu.get_capabilities().get("avx2"):
        return False
    return all(
        (rows.half().float() - rows).abs_().max() <= _UNDERFLOW for rows in matrix.split(256)
    )


def _suits_onednn(matrix: Tensor) -> bool:
    if not matrix.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    capabilities = torch.cpu.get_capabilities()
    if capabilities["architecture"] != "x86_64":
        return False
    has_bfloat16 = bool(capabilities.get("avx512_bf16"))
    return matrix.dtype == torch.float32 or (matrix.dtype == torch.bfloat16 and has_bfloat16)
