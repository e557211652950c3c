"""Calls avx2.c, whose float32 kernels beat torch's on processors with AVX2 and no AVX-512."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from groupmesh.models.native.build import CompileError, load_library
from groupmesh.process.entry import warn_user

_SIGNATURES = {
    "matmul": "pipiipiiiiii",
    "narrow": "pppii",
    "narrow_matmul": "pppiii",
    "attend": "pppppppppp" + "iiiiiiid",
}
_PANEL = 16


@cache
def library() -> ctypes.CDLL:
    return load_library(Path(__file__).with_suffix(".c"), _SIGNATURES)


def suits(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_cpu and _is_usable()


@cache
def _is_usable() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return False
    try:
        library()
    except CompileError as error:
        warn_user(f"matmuls are slower without a C compiler that has OpenMP: {error}")
        return False
    return True


def product(x: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """Returns x @ b, or adds that to `onto`, whose columns are adjacent. Other strides are free."""
    (rows, depth), columns = x.shape, b.shape[1]
    y = x.new_empty(rows, columns) if onto is None else onto
    assert x.dtype == b.dtype == y.dtype == torch.float32 and len(b) == depth
    assert y.shape == (rows, columns) and (y.stride(1) == 1 or columns < 2)
    if not (rows and depth and columns):
        return y.zero_() if onto is None else y
    factors = x.data_ptr(), *x.stride(), b.data_ptr(), *b.stride()
    library().matmul(y.data_ptr(), y.stride(0), *factors, rows, depth, columns, onto is not None)
    return y


def narrow_matmul(matrix: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """Returns a linear layer that keeps its matrix in bfloat16, or None if that loses a digit."""
    assert matrix.dtype == torch.float32
    matrix, (columns, depth), is_exact = matrix.contiguous(), matrix.shape, ctypes.c_bool()
    panels = torch.empty(-(-columns // _PANEL), depth, _PANEL, dtype=torch.bfloat16)
    library().narrow(panels.data_ptr(), ctypes.byref(is_exact), matrix.data_ptr(), depth, columns)
    if not is_exact:
        return None

    def linear(x: Tensor) -> Tensor:
        assert x.dtype == torch.float32 and x.shape[-1] == depth
        x, y = x.contiguous(), x.new_empty(*x.shape[:-1], columns)
        if rows := x.numel() // depth:
            given = y.data_ptr(), x.data_ptr(), panels.data_ptr()
            library().narrow_matmul(*given, rows, depth, columns)
        return y if bias is None else y.add_(bias)

    return linear
