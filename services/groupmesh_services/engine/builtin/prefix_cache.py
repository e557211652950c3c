"""The keys and values of contexts that have been computed, for the requests that extend them."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

BLOCK = 16
_Key = tuple[Hashable, tuple[Hashable, ...]]


class PrefixCache:
    """Whole blocks only, in a tree, so that a common start is stored once. The least recently used
    go first. A scope names the weights, so nothing stale is ever found."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget = budget_bytes
        self._blocks: OrderedDict[_Key, tuple[int, Tensor]] = OrderedDict()
        self._numbers = itertools.count()
        self.bytes = 0

    def find(self, scope: Hashable, tokens: Sequence[Hashable]) -> list[Tensor]:
        """The blocks with which `tokens` start."""
        return self._walk(scope, tokens, None)

    def store(
        self, scope: Hashable, tokens: Sequence[Hashable], read: Callable[[int], Tensor]
    ) -> None:
        """`read` gives a copy of the block at a position."""
        if self._budget:
            self._walk(scope, tokens, read)
        while self.bytes > self._budget:
            self.bytes -= self._blocks.popitem(last=False)[1][1].nbytes

    def clear(self) -> None:
        self._blocks.clear()
        self.bytes = 0

    def _walk(
        self, parent: Hashable, tokens: Sequence[Hashable], read: Callable[[int], Tensor] | None
    ) -> list[Tensor]:
        path: list[_Key] = []
        blocks: list[Tensor] = []
        for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
            key = (parent, tuple(tokens[start : start + BLOCK]))
            if key not in self._blocks:
                if read is None or (blocks and (len(blocks) + 1) * blocks[0].nbytes > self._budget):
                    break
                self._blocks[key] = next(self._numbers), read(start)
                self.bytes += self._blocks[key][1].nbytes
            parent, block = self._blocks[key]
            path.append(key)
            blocks.append(block)
        for key in reversed(path):  # So that a block outlives those that need it.
            self._blocks.move_to_end(key)
        return blocks
