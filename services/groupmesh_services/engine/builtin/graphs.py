"""Decoding steps as CUDA graphs. Launching a step's kernels one by one takes longer than they run.

A graph reads fixed addresses. So a step's inputs are copied into one table on the device, and
each adapter into tensors that the graphs keep, so that a new version needs no new capture.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from groupmesh.models.cuda import require_close, to_device
from groupmesh.models.weights import Adapter
from groupmesh_services.engine.builtin.addresses import FIELDS, step_table
from groupmesh_services.engine.builtin.decoder import Batch, Decoder, FusedAdapter, Step
from groupmesh_services.engine.builtin.kv_cache import KVCache
from groupmesh_services.engine.builtin.operations import LowRank
from groupmesh_services.engine.builtin.triton_operations import TritonOperations

# Every adapter of a graph is computed for all of its rows.
_MOST_ADAPTERS = 4
_MOST_GRAPHS = 32
_TOKEN, _POSITION, _ADAPTER = range(FIELDS, FIELDS + 3)


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    logits: Tensor


class _HeldAdapter:
    """Tensors at fixed addresses, into which any adapter of one layout can be copied."""

    def __init__(self, source: FusedAdapter) -> None:
        self._own = [LowRank(x.down.clone(), x.up.clone()) for x in _factors(source)]
        self.adapter = replace(source, fused=dict(zip(source.fused, self._own, strict=True)))
        self._serial = source.serial

    def take(self, source: FusedAdapter) -> None:
        if source.serial != self._serial:
            for own, new in zip(self._own, _factors(source), strict=True):
                own.down.copy_(new.down)
                own.up.copy_(new.up)
            self._serial = source.serial


def _factors(adapter: FusedAdapter) -> list[LowRank]:
    return [adapt for adapt in adapter.fused.values() if isinstance(adapt, LowRank)]


class Graphs:
    """CUDA graphs, captured on first use for each batch size and layout of adapters."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._stream = decoder, torch.cuda.Stream(decoder.device)
        self.clear()

    def clear(self) -> None:
        """Drops the graphs. They point into the weights, so new weights need new graphs."""
        self._graphs: dict[Hashable, _Graph] = {}
        self._held: dict[Hashable, _HeldAdapter] = {}
        # They run one at a time, so they share their memory. A pool ends with its last graph.
        self._pool = torch.cuda.graph_pool_handle()

    def step(self, step: Step) -> Tensor:
        """Does `Decoder.step` by replaying a graph. The next call overwrites the logits."""
        users = dict.fromkeys(step.adapters)
        adapters = sorted(filter(None, users), key=lambda adapter: adapter.serial)
        if len(adapters) > _MOST_ADAPTERS:
            return self._decoder.step(step)
        size, is_mixed = padded_size(len(step.source_of)), len(users) > 1
        key = size, is_mixed, *(adapter.layout for adapter in adapters)
        if key not in self._graphs and len(self._graphs) >= _MOST_GRAPHS:
            self.clear()
        held = [self._hold(number, adapter) for number, adapter in enumerate(adapters)]
        inputs = to_device(_inputs(step, adapters, size), self._decoder.device)
        if key not in self._graphs:
            self._graphs[key] = self._capture(inputs, held, is_mixed)
        graph = self._graphs[key]
        graph.inputs.copy_(inputs)
        graph.graph.replay()
        return graph.logits[: len(step.tokens)]

    def _hold(self, number: int, adapter: FusedAdapter) -> FusedAdapter:
        if (key := (number, adapter.layout)) not in self._held:
            self._held[key] = _HeldAdapter(adapter)
        self._held[key].take(adapter)
        return self._held[key].adapter

    def _capture(self, inputs: Tensor, adapters: Sequence[FusedAdapter], is_mixed: bool) -> _Graph:
        decoder, operations = self._decoder, self._decoder.operations
        assert isinstance(operations, TritonOperations)

        def compute() -> Tensor:
            adapted = [
                (adapter, inputs[:, _ADAPTER] == number if is_mixed else inputs[:, _ADAPTER])
                for number, adapter in enumerate(adapters, 1)
            ]
            tokens, positions = inputs[:, _TOKEN], inputs[:, _POSITION]
            return decoder.next_logits(
                tokens, positions, Batch(operations.for_table(inputs), adapted)
            )

        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # The outer context also restores the stream after a capture that fails.
        with torch.cuda.stream(self._stream):
            # Kernels compile and cuBLAS sets itself up on first use, which a capture forbids.
            # Running a step twice only writes the same keys and values again.
            compute()
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                logits = compute()
        torch.cuda.current_stream().wait_stream(self._stream)
        return _Graph(graph, inputs, logits)


def padded_size(rows: int) -> int:
    """Rounds a batch size up, to need few captures. Up to 32 rows cost hardly more than one."""
    return 8 if rows <= 8 else 32 if rows <= 32 else rows + -rows % 64


def _inputs(step: Step, adapters: Sequence[FusedAdapter], size: int) -> np.ndarray:
    """Returns the address table, plus each computed token's id, position and adapter."""
    inputs = np.zeros((size, FIELDS + 3), np.int64)
    table = step_table(step.suffixes, step.prefixes, step.prefix_of, step.source_of)
    inputs[: len(table), :FIELDS] = table
    number_of: dict[FusedAdapter | None, int] = {
        adapter: n for n, adapter in enumerate(adapters, 1)
    }
    numbers = [number_of.get(adapter, 0) for adapter in step.adapters]
    inputs[: len(numbers), FIELDS:].T[:] = step.tokens, step.positions, numbers
    return inputs


def compare_with_eager(decoder: Decoder) -> None:
    """Raises unless a graph follows new tokens, caches and adapters as the plain launches do.

    The batch needs no padding, so both run the same kernels, and deep models amplify no rounding.
    """
    graphs, chance, rows = Graphs(decoder), torch.Generator(), padded_size(1)
    layer, outputs = decoder.linears[0].layers[0]
    inputs = decoder.embedding.shape[1]

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=chance)

    def span(length: int) -> Tensor:
        return (empty := decoder.empty_span(length)).copy_(noise(*empty.shape))

    for turn in (1, 2):
        factors = {f"{layer}.weight": (noise(outputs, 8), noise(8, inputs) / inputs**0.5)}
        prefixes, suffixes = KVCache(1), KVCache(1)
        prefixes.extend([span(3 * turn)])
        suffixes.extend([span(row % (turn + 1)) for row in range(rows)], spare=1)
        step = Step(
            tokens=[turn * row for row in range(rows)],
            positions=[3 * turn + length for length in suffixes.lengths],
            adapters=[decoder.fuse(Adapter(factors, 1.0))] * rows,
            suffixes=suffixes,
            prefixes=prefixes,
            prefix_of=[0] * rows,
            source_of=range(rows),
        )
        require_close(graphs.step(step), decoder.step(step))
