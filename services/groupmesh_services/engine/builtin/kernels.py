"""Decoder operations from kernels.c, compiled for this model and CPU as the engine starts.

A decoding step's tensors are so small that torch spends half of it on calls and copies.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from groupmesh.models.native.build import load_library
from groupmesh_services.engine.builtin.addresses import Table, prefill_table, step_table
from groupmesh_services.engine.builtin.kv_cache import KVCache
from groupmesh_services.engine.builtin.operations import (
    Adapt,
    Attention,
    Heads,
    Operations,
    Prefill,
)

_PANEL = 16
_SIGNATURES = {
    "rms_norm": "pppiid",
    "swiglu": "ppii",
    "rope": "pppi",
    "adapt": "pppippiii",
    "delta_step": "ppppppiii",
    "attend": "ppipiip",
}


class Kernels(Operations):
    name = "C kernels"
    reads_prefixes = True

    def __init__(self, heads: Heads, dtype: torch.dtype) -> None:
        super().__init__(heads)
        self._dtype = dtype
        self._library = load_library(
            Path(__file__).with_suffix(".c"),
            _SIGNATURES,
            BFLOAT16=int(dtype == torch.bfloat16),
            WIDTH=heads.width,
            KV_HEADS=heads.keys,
            SHARING=heads.queries // heads.keys,
        )

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out, (rows, size) = torch.empty_like(x), x.shape
        self._library.rms_norm(
            out.data_ptr(), self._at(x), self._at(weight, size), rows, size, epsilon
        )
        return out

    def swiglu(self, both: Tensor) -> Tensor:
        out = both.new_empty(len(both), both.shape[1] // 2)
        self._library.swiglu(out.data_ptr(), self._at(both), *out.shape)
        return out

    def rope(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None = None, epsilon: float = 0
    ) -> None:
        if norm is not None:
            self._normed_heads(qkv, norm, epsilon)
        size = len(qkv) * self.heads.width
        self._library.rope(self._at(qkv), self._at(cos, size), self._at(sin, size), len(qkv))

    def delta_step(
        self, matrices: Tensor, both: Tensor, value: Tensor, decay: Tensor, beta: Tensor
    ) -> Tensor:
        given = [matrices, *(part.contiguous() for part in (both, value, decay, beta))]
        assert matrices.is_contiguous() and all(part.dtype == torch.float32 for part in given)
        out = torch.zeros(value.shape)
        self._library.delta_step(*(part.data_ptr() for part in (out, *given)), *matrices.shape)
        return out

    def for_adapter(self, down: Tensor, up: Tensor, like: Tensor) -> Adapt:
        inputs, outputs, spare = down.shape[1], len(up), -len(down) % _PANEL
        down, up = _in_panels(down), _in_panels(pad(up, (0, spare)) if spare else up)
        sizes = inputs, up.shape[1], outputs

        def adapt(y: Tensor, x: Tensor, places: Tensor) -> None:
            given = self._at(y, len(x) * outputs), self._at(x, len(y) * inputs), places.data_ptr()
            self._library.adapt(*given, len(places), down.data_ptr(), up.data_ptr(), *sizes)

        return adapt

    def for_step(
        self,
        suffixes: KVCache,
        prefixes: KVCache,
        prefix_of: Sequence[int],
        source_of: Sequence[int],
    ) -> Attention:
        assert suffixes.tensor.dtype == prefixes.tensor.dtype == self._dtype
        return self._attention(
            step_table(suffixes, prefixes, prefix_of, source_of), len(set(source_of))
        )

    def for_prefill(self, prefills: Sequence[Prefill]) -> Attention:
        assert all(prefix.dtype == suffix.dtype == self._dtype for prefix, suffix, _ in prefills)
        tokens = prefill_table(prefills)
        return self._attention(tokens, len(tokens))

    def _attention(self, tokens: Table, sources: int) -> Attention:
        table, (queries, keys, width) = torch.tensor(tokens), self.heads

        def attend(layer: int, qkv: Tensor, window: int = 0, sinks: Tensor | None = None) -> Tensor:
            out = qkv.new_empty(sources, queries * width)
            given = self._at(qkv, sources * (queries + 2 * keys) * width)
            rule = window, None if sinks is None else self._at(sinks, queries)
            self._library.attend(out.data_ptr(), given, layer, table.data_ptr(), len(tokens), *rule)
            return out

        return attend

    def _at(self, tensor: Tensor, size: int | None = None) -> int:
        assert tensor.dtype == self._dtype and tensor.is_contiguous()
        assert size is None or tensor.numel() == size
        return tensor.data_ptr()


def _in_panels(matrix: Tensor) -> Tensor:
    """Repacks a matrix of [outputs, inputs] as [panels, inputs, _PANEL]."""
    whole = pad(matrix, (0, 0, 0, spare)) if (spare := -len(matrix) % _PANEL) else matrix
    return whole.float().reshape(-1, _PANEL, matrix.shape[1]).mT.contiguous()
