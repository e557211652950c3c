"""Calls avx.c and attention.c, whose kernels beat torch's on processors with AVX2 or AVX-512."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from groupmesh.models.native.build import CompileError, load_library
from groupmesh.process.entry import warn_user

_SIGNATURES = {
    "avx": {"matmul": "pipiipiiiiiii", "narrow_panels": "pppii", "narrow_matmul": "pppiiii"},
    "attention": {"attend": "pppppppppp" + "iiiiiiid"},
}
# A panel has at most this many rows, of four bytes for each column.
_DEPTH = 768
# The floats in a vector, or 0 on other processors.
LANES = {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 0)


def library(name: str = "avx", dtype: torch.dtype = torch.float32) -> ctypes.CDLL:
    return _library(name, dtype == torch.bfloat16, LANES)


@cache
def _library(name: str, is_narrow: bool, lanes: int) -> ctypes.CDLL:
    source = Path(__file__).with_name(f"{name}.c")
    defined = {"BFLOAT16": int(is_narrow), "LANES": lanes, "DEPTH": _DEPTH}
    return load_library(source, _SIGNATURES[name], **defined)


def suits(tensor: Tensor) -> bool:
    return tensor.is_cpu and _is_usable(tensor.dtype, LANES)


@cache
def _is_usable(dtype: torch.dtype, lanes: int) -> bool:
    if not lanes or dtype not in (torch.float32, torch.bfloat16):
        return False
    has = torch.cpu.get_capabilities().get
    # oneDNN is far faster with AMX.
    if dtype == torch.bfloat16 and (lanes < 16 or not has("avx512_bf16") or has("amx_bf16")):
        return False
    try:
        library(dtype=dtype)
    except CompileError as error:
        warn_user(f"matmuls are slower without a C compiler that has OpenMP: {error}")
        return False
    return True


def product(x: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """Returns x @ b, or adds that to `onto`, whose columns are adjacent. Other strides are free."""
    (rows, depth), columns, dtype = x.shape, b.shape[1], x.dtype
    assert b.dtype == dtype and len(b) == depth and dtype in (torch.float32, torch.bfloat16)
    if onto is not None:
        assert onto.shape == (rows, columns) and onto.dtype == dtype
        assert onto.stride(1) == 1 or columns < 2
    if not (rows and depth and columns):
        return x.new_zeros(rows, columns) if onto is None else onto
    if dtype == torch.bfloat16 and (depth % 2 or x.stride(1) != 1):
        x = pad(x, (0, depth % 2)).contiguous()
    # A deeper product passes over y several times, and its partial sums must not be rounded.
    summed = dtype if depth <= 2 * _DEPTH else torch.float32
    y = x.new_empty(rows, columns, dtype=summed) if onto is None else onto.to(summed)
    factors = x.data_ptr(), *x.stride(), b.data_ptr(), *b.stride()
    sizes = rows, depth, columns, onto is not None, summed == torch.bfloat16
    library(dtype=dtype).matmul(y.data_ptr(), y.stride(0), *factors, *sizes)
    if onto is None:
        return y.to(dtype)
    return onto if y is onto else onto.copy_(y)


def narrow_matmul(matrix: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """Returns a linear layer that keeps its matrix in bfloat16, or None if that loses a digit."""
    matrix, (columns, depth), is_exact = matrix.contiguous(), matrix.shape, ctypes.c_bool()
    dtype, compiled, width = matrix.dtype, library(dtype=matrix.dtype), 2 * LANES
    if dtype == torch.bfloat16 and depth % 2:
        return None
    panels = torch.empty(-(-columns // width), depth, width, dtype=torch.bfloat16)
    given = panels.data_ptr(), ctypes.byref(is_exact), matrix.data_ptr()
    compiled.narrow_panels(*given, depth, columns)
    if not is_exact:
        return None

    def linear(x: Tensor) -> Tensor:
        assert x.dtype == dtype and x.shape[-1] == depth
        x, y = x.contiguous(), x.new_empty(*x.shape[:-1], columns)
        if bias is not None:
            y.copy_(bias)
        if rows := x.numel() // depth:
            given = y.data_ptr(), x.data_ptr(), panels.data_ptr()
            compiled.narrow_matmul(*given, rows, depth, columns, bias is not None)
        return y

    return linear
