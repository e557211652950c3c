"""The prefix cache: the keys and values of computed contexts, for requests that extend them."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

BLOCK = 16
_Key = tuple[Hashable, tuple[Hashable, ...]]


class PrefixCache:
    """A tree of KV blocks, so that a shared prefix is stored once. A last block may be short. The
    least recently used go first. A scope names the weights, so nothing stale is ever found."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget = budget_bytes
        self._blocks: OrderedDict[_Key, tuple[int, Tensor]] = OrderedDict()
        self._numbers = itertools.count()
        self.bytes = 0

    def find(self, scope: Hashable, tokens: Sequence[Hashable]) -> list[Tensor]:
        """Returns the blocks of the cached prefix of `tokens`."""
        return self._walk(scope, tokens, None)

    def store(
        self, scope: Hashable, tokens: Sequence[Hashable], read: Callable[[int], Tensor]
    ) -> None:
        """Caches the missing blocks of `tokens`. `read` returns a copy of the one at a position."""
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
        for start in range(0, len(tokens), BLOCK):
            wanted = tuple(tokens[start : start + BLOCK])
            has_room = not blocks or (len(blocks) + 1) * blocks[0].nbytes <= self._budget
            if read and has_room and (parent, wanted) not in self._blocks:
                self._blocks[parent, wanted] = next(self._numbers), (block := read(start))
                self.bytes += block.nbytes
            starts = ((parent, wanted[:length]) for length in range(len(wanted), 0, -1))
            if not (key := next((key for key in starts if key in self._blocks), None)):
                break
            parent, block = self._blocks[key]
            path.append(key)
            blocks.append(block)
            if len(key[1]) < BLOCK:
                break
        for key in reversed(path):  # So that a block outlives those that need it.
            self._blocks.move_to_end(key)
        return blocks
