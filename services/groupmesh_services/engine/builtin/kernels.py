"""Decoder operations in C, compiled for this model and CPU as the engine starts.

A decoding step's tensors are so small that torch spends half of it on calls and copies.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from groupmesh.models.native import pointwise
from groupmesh.models.native.build import load_library
from groupmesh_services.engine.builtin.addresses import Table, prefill_table, step_table
from groupmesh_services.engine.builtin.kv_cache import KVCache
from groupmesh_services.engine.builtin.operations import (
    Adapt,
    AdaptedLayer,
    Attention,
    Heads,
    Operations,
    Prefill,
)

_PANEL = 16
_SIGNATURES = {
    "in_panels": "ppii",
    "adapt": "pppipiiiid",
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
        pointwise.library(dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return pointwise.rms_norm(x, weight, epsilon)

    def swiglu(self, both: Tensor) -> Tensor:
        return pointwise.swiglu(both)

    def rope(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None = None, epsilon: float = 0
    ) -> None:
        pointwise.rope(self._normed_heads(qkv, norm, epsilon), cos, sin, in_place=True)

    def delta_step(
        self, matrices: Tensor, both: Tensor, value: Tensor, decay: Tensor, beta: Tensor
    ) -> Tensor:
        given = [matrices, *(part.contiguous() for part in (both, value, decay, beta))]
        assert matrices.is_contiguous() and all(part.dtype == torch.float32 for part in given)
        out = torch.zeros(value.shape)
        self._library.delta_step(*(part.data_ptr() for part in (out, *given)), *matrices.shape)
        return out

    def for_adapter(self, layers: Sequence[AdaptedLayer], scale: float, like: Tensor) -> Adapt:
        panels, entries, outputs = [], [], 0
        for width, factors in layers:
            if factors:
                panels += [up := self._in_panels(factors[0]), down := self._in_panels(factors[1])]
                rank, inputs = factors[1].shape
                assert factors[0].shape == (width, rank)
                entries.append((down.data_ptr(), up.data_ptr(), rank, outputs, width))
            outputs += width
        ranks = _PANEL * sum(len(down) for down in panels[1::2])
        table, sizes = torch.tensor(entries), (len(entries), ranks, inputs, outputs, scale)

        # `kept` holds on to the tensors that the table points into.
        def adapt(y: Tensor, x: Tensor, places: Tensor, kept: object = panels) -> None:
            rows = x.shape[0]
            given = self._at(y, rows * outputs), self._at(x, rows * inputs), places.data_ptr()
            self._library.adapt(*given, places.numel(), table.data_ptr(), *sizes)

        return adapt

    def _in_panels(self, matrix: Tensor) -> Tensor:
        matrix, (columns, depth) = matrix.float().contiguous(), matrix.shape
        panels = matrix.new_empty(-(-columns // _PANEL), depth, _PANEL)
        self._library.in_panels(panels.data_ptr(), matrix.data_ptr(), columns, depth)
        return panels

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
