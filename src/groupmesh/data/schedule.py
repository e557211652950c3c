"""Which row fills which slot. It is part of the run directory's format and must never change."""

import bisect
import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

from groupmesh.data.snapshot import IndexedSnapshot
from groupmesh.protocol.seeds import derive_seed

_HALF = Fraction(1, 2)


class Schedule:
    """Gives each source its share of the slots, and each its own epochs."""

    def __init__(
        self,
        rows: IndexedSnapshot,
        digest: str,
        seed: int,
        first_slot: int,
        carried: Sequence[int] = (),
    ) -> None:
        """The `carried` slots were passed over before these rows came, and get the first ones."""
        self._carried = {slot: place for place, slot in enumerate(carried)}
        self._digest, self._seed, self._first_slot = digest, seed, first_slot
        self._rows = len(rows)
        self._sources: list[range] = []
        self._weights: list[Fraction] = []
        start = 0
        while start < len(rows) and (share := rows[start].get("share")):
            places = range(len(rows))
            end = bisect.bisect(places, share[0], start + 1, key=lambda n: rows[n]["share"][0])
            self._sources.append(places[start:end])
            self._weights.append(Fraction(str(share[1])))
            start = end

    def position(self, slot: int, draw: int = 0) -> int:
        """Returns the slot's row. A redraw stays with the slot's source."""
        slot = self._carried.get(slot, slot - self._first_slot)
        if not self._sources:
            return row_for_slot(self._digest, self._seed, self._rows, slot, draw)
        number, turn = source_for_slot(self._weights, slot)
        source = self._sources[number]
        return source[row_for_slot(f"{self._digest}/{number}", self._seed, len(source), turn, draw)]


def source_for_slot(weights: Sequence[Fraction], slot: int) -> tuple[int, int]:
    """Returns the slot's source, and how many slots that has had before.

    A source's turn k comes at the time (k + 1/2) / weight, and slots are the turns in order of
    time. So shares hold over any few slots, and not only on average.
    """
    earlier = max(slot - len(weights), 0) / sum(weights)
    turns = [math.ceil(earlier * weight - _HALF) for weight in weights]
    coming = [((turn + _HALF) / weights[n], n, turn) for n, turn in enumerate(turns)]
    heapq.heapify(coming)
    for _ in range(slot - sum(turns)):
        time, number, turn = coming[0]
        heapq.heapreplace(coming, (time + 1 / weights[number], number, turn + 1))
    return coming[0][1:]


def row_for_slot(digest: str, seed: int, rows: int, slot: int, draw: int = 0) -> int:
    """First draws visit every row once per epoch. Redraws come from a separate stream."""
    if draw:
        return derive_seed("redraw", digest, seed, slot, draw) % rows
    epoch, position = divmod(slot, rows)
    return _permute(position, rows, derive_seed("epoch", digest, seed, epoch))


def _permute(position: int, size: int, key: int) -> int:
    """Computes one entry of a shuffle, without building it, by a Feistel network, repeated until in
    range."""
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    mask = (1 << half) - 1
    while True:
        left, right = position >> half, position & mask
        for round_number in range(6):
            left, right = right, left ^ (derive_seed(key, round_number, right) & mask)
        position = left << half | right
        if position < size:
            return position
