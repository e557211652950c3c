"""The KV cache: a dense tensor in which each row holds the keys and values of a span of tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from groupmesh.models.cuda import to_device


class KVCache:
    """Holds a span per row: [2 * layers, heads, positions, width], keys before values per layer."""

    def __init__(self, row_step: int, *, masked: bool = False) -> None:
        """Starts empty. Spare room is free until written, but a `masked` cache has to zero it."""
        self._row_step, self._masked = row_step, masked
        #: [2 * layers, rows, heads, positions, width]
        self.tensor = torch.empty(0, 0, 0, 0, 0)
        self.lengths: list[int] = []

    def __getitem__(self, row: int) -> Tensor:
        return self.tensor[:, row, :, : self.lengths[row]]

    def extend(self, spans: Sequence[Tensor], spare: int = 0) -> None:
        if spans:
            longest = max(span.shape[2] for span in spans)
            self.reserve(len(self.lengths) + len(spans), longest, spare, spans[0])
        for span in spans:
            self.lengths.append(span.shape[2])
            self[len(self.lengths) - 1].copy_(span)

    def reserve(self, rows: int, length: int, spare: int, like: Tensor) -> None:
        """Makes room for `rows` of `length`. Growing one axis trims the other to what is used."""
        old, used, live = self.tensor, max(self.lengths, default=0), len(self.lengths)
        if rows <= old.shape[1] and length <= old.shape[3]:
            return
        layers, heads, _, width = like.shape
        rows, length = rows + -rows % self._row_step, max(length, used) + spare
        self.tensor = like.new_empty(layers, rows, heads, length, width)
        if self._masked:  # A masked NaN would still spoil the attention's sum.
            self.tensor.zero_()
        if live:
            self.tensor[:, :live, :, :used] = old[:, :live, :, :used]

    def keep(self, rows: Sequence[int]) -> None:
        """Keeps only these rows, in this order. Each must stay or move to a lower index."""
        for new, old in enumerate(rows):
            if new != old:
                self.tensor[:, new, :, : self.lengths[old]] = self[old]
        self.lengths = [self.lengths[row] for row in rows]
        if not rows:
            self.tensor = torch.empty(0, 0, 0, 0, 0)

    def scrub(self) -> None:
        """Zeroes the NaNs and infinities that a row left behind, which a mask would not hide."""
        if self._masked:
            self.tensor.nan_to_num_(0, 0, 0)

    def step_mask(self, window: int) -> Tensor:
        """Returns the additive mask for each row's next token, of [rows, 1, 1, positions]."""
        lengths = to_device(self.lengths, self.tensor.device)[:, None]
        distance = lengths - torch.arange(max(self.lengths) + 1, device=lengths.device)
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        return self.tensor.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None, None]
