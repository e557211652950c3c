"""The states of linear attention. A sequence has one, where attention has keys and values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupmesh.models.architecture import recurrent_layers, recurrent_shapes
from groupmesh.models.cuda import to_device
from groupmesh.models.linear_attention import DeltaInputs, delta_rule
from groupmesh_services.engine.builtin.kv_cache import KVCache
from groupmesh_services.engine.builtin.operations import Operations, leader_rows

_Advance = Callable[[Tensor, DeltaInputs], Tensor]


class State(NamedTuple):
    """Both are float32, have the layers first, and never change once they are filled."""

    matrices: Tensor
    #: The convolution's last inputs.
    recent: Tensor


class RecurrentStates:
    """Holds the state of each running row."""

    def __init__(self, config: Any, device: torch.device, operations: Operations) -> None:
        self._advance = partial(_advance, operations)
        self._index = {layer: n for n, layer in enumerate(recurrent_layers(config))}
        self._shapes, self._device = recurrent_shapes(config), device
        self._rows = KVCache(8), KVCache(8)

    @property
    def bytes(self) -> int:
        return sum(part.tensor.nbytes for part in self._rows)

    def zeros(self) -> State:
        return State(
            *(torch.zeros(len(self._index), *s, device=self._device) for s in self._shapes)
        )

    def copy_of(self, row: int) -> State:
        return State(*(part[row].clone() for part in self._rows))

    def extend(self, states: Sequence[State]) -> None:
        for part, new in zip(self._rows, zip(*states, strict=True), strict=True):
            part.extend(new)

    def keep(self, rows: Sequence[int]) -> None:
        for part in self._rows:
            part.keep(rows)

    def for_step(self, source_of: Sequence[int]) -> "StepRecurrence":
        rows = State(*(part.tensor[:, : len(source_of)] for part in self._rows))
        return StepRecurrence(self._index, self._advance, rows, source_of)

    def for_prefill(self, starts: Sequence[State], counts: Sequence[int]) -> "PrefillRecurrence":
        return PrefillRecurrence(self._index, self._advance, starts, counts)


class StepRecurrence:
    """Advances every row by one token, in place."""

    def __init__(
        self, index: dict[int, int], advance: _Advance, rows: State, source_of: Sequence[int]
    ) -> None:
        self._index, self._advance, self._rows = index, advance, rows
        self._sources: Tensor | slice = slice(None)
        self._leaders: Tensor | slice = slice(None)
        if len(leaders := leader_rows(source_of)) < len(source_of):
            device = rows.matrices.device
            self._sources = to_device(source_of, device)
            self._leaders = to_device([*leaders.values()], device)

    def convolve(self, layer: int, inputs: Tensor, taps: Tensor) -> Tensor:
        recent = self._rows.recent[self._index[layer], :, 0]
        window = torch.cat([recent, inputs[self._sources, None]], 1)
        recent.copy_(window[:, 1:])
        return (window[self._leaders] * taps).sum(1)

    def scan(self, layer: int, inputs: DeltaInputs) -> Tensor:
        matrices = self._rows.matrices[self._index[layer]]
        output = self._advance(matrices, DeltaInputs(*(part[self._sources] for part in inputs)))
        return output[self._leaders]


class PrefillRecurrence:
    """Advances each sequence by its new tokens. The state before the last of them is kept too,
    because a request that finds its whole prompt cached computes that token again."""

    def __init__(
        self,
        index: dict[int, int],
        advance: _Advance,
        starts: Sequence[State],
        counts: Sequence[int],
    ) -> None:
        self._advance = advance
        self._index, self._starts, self._counts = index, starts, list(counts)
        self.before_last, self.ends = (
            [State(*map(torch.empty_like, start)) for start in starts] for _ in range(2)
        )

    def convolve(self, layer: int, inputs: Tensor, taps: Tensor) -> Tensor:
        index, outputs = self._index[layer], []
        for n, own in enumerate(inputs.split(self._counts)):
            whole = torch.cat([self._starts[n].recent[index, 0], own])
            self.before_last[n].recent[index, 0] = whole[-len(taps) : -1]
            self.ends[n].recent[index, 0] = whole[len(own) :]
            outputs.append(sum(whole[at : at + len(own)] * tap for at, tap in enumerate(taps)))
        return torch.cat(outputs)  # type: ignore[arg-type]

    def scan(self, layer: int, inputs: DeltaInputs) -> Tensor:
        index, outputs = self._index[layer], []
        for n, own in enumerate(zip(*(part.split(self._counts) for part in inputs), strict=True)):
            state = self._starts[n].matrices[index, None]
            if len(own[0]) > 1:
                output, state = delta_rule(DeltaInputs(*(part[None, :-1] for part in own)), state)
                outputs.append(output[0])
            self.before_last[n].matrices[index] = self.ends[n].matrices[index] = state[0]
            last = DeltaInputs(*(part[-1:] for part in own))
            outputs.append(self._advance(self.ends[n].matrices[index, None], last))
        return torch.cat(outputs)


def _advance(operations: Operations, matrices: Tensor, inputs: DeltaInputs) -> Tensor:
    """Applies the delta rule in place to [rows, heads, key width, value width], for one token a
    row."""
    query, key, value, log_decay, beta = (part.float().flatten(0, 1) for part in inputs)
    both = torch.stack([key, query], 1)
    both *= both.square().sum(2, keepdim=True).add_(1e-6).rsqrt_()
    flat = matrices.view(-1, *matrices.shape[2:])
    output = operations.delta_step(flat, both, value, log_decay.exp(), beta)
    return output.mul_(key.shape[1] ** -0.5).view(inputs.value.shape).to(inputs.value.dtype)
