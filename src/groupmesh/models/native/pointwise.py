"""Calls pointwise.c, on any CPU in float32 or bfloat16. Each kernel passes over its tensors once,
where torch would several times. Given `d_out`, it returns the gradient of its input."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from groupmesh.models.native.build import CompileError, load_library
from groupmesh.process.entry import warn_user

DTYPES = torch.float32, torch.bfloat16
_SIGNATURES = {
    "rms_norm": "ppppiid",
    "swiglu": "pppii",
    "rope": "pipippiiii",
    "log_probs": "ppppiid",
}


@cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    assert dtype in DTYPES
    source = Path(__file__).with_suffix(".c")
    return load_library(source, _SIGNATURES, BFLOAT16=int(dtype == torch.bfloat16))


def suits(x: Tensor, *others: Tensor) -> bool:
    is_alike = all(other.dtype == x.dtype for other in others)
    return x.is_cpu and x.dtype in DTYPES and is_alike and _is_usable(x.dtype)


@cache
def _is_usable(dtype: torch.dtype) -> bool:
    try:
        library(dtype)
    except CompileError as error:
        warn_user(f"training is slower without a C compiler that has OpenMP: {error}")
        return False
    return True


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, d_out: Tensor | None = None) -> Tensor:
    x, size = x.contiguous(), x.shape[-1]
    out, d_out = torch.empty_like(x), None if d_out is None else d_out.contiguous()
    given = _at(d_out, x, x.numel()), x.data_ptr(), _at(weight, x, size)
    library(x.dtype).rms_norm(out.data_ptr(), *given, x.numel() // size, size, epsilon)
    return out


def swiglu(both: Tensor, d_out: Tensor | None = None) -> Tensor:
    """Applies SwiGLU to the two halves of each row."""
    both, (rows, whole) = both.contiguous(), both.shape
    size, d_out = whole // 2, None if d_out is None else d_out.contiguous()
    out = both.new_empty(rows, size if d_out is None else whole)
    given = _at(d_out, both, rows * size), _at(both, both, 2 * rows * size)
    library(both.dtype).swiglu(out.data_ptr(), *given, rows, size)
    return out


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, backward: bool = False, in_place: bool = False
) -> Tensor:
    """Rotates x of [tokens, heads, width] by `rope_at`'s angles, or with `backward` a gradient."""
    tokens, heads, width = x.shape
    if x.stride()[1:] != (width, 1):
        assert not in_place
        x = x.contiguous()
    out, cos, sin = x if in_place else x.new_empty(x.shape), cos.contiguous(), sin.contiguous()
    given = out.data_ptr(), out.stride(0), x.data_ptr(), x.stride(0)
    angles = _at(cos, x, tokens * width), _at(sin, x, tokens * width)
    library(x.dtype).rope(*given, *angles, tokens, heads, width, backward)
    return out


def log_probs(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns the targets' logprobs and the entropies, and leaves a gradient in `logits`."""
    (rows, size), targets = logits.shape, targets.long().contiguous()
    assert logits.is_contiguous() and targets.shape == (rows,)
    if not ((targets >= 0) & (targets < size)).all():
        raise IndexError(f"a token id is outside the vocabulary of {size}")
    out, entropy = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    given = (x.data_ptr() for x in (out, entropy, logits, targets))
    library(logits.dtype).log_probs(*given, rows, size, temperature)
    return out, entropy


def _at(tensor: Tensor | None, like: Tensor, size: int) -> int | None:
    if tensor is None:
        return None
    assert tensor.dtype == like.dtype and tensor.numel() == size and tensor.is_contiguous()
    return tensor.data_ptr()
