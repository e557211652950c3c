"""Which waiting request goes next, when engines are full. No I/O."""

from collections import deque
from collections.abc import Mapping
from typing import Generic, TypeVar

T = TypeVar("T")
_CREDIT_TOKENS = 4096


class FairQueue(Generic[T]):
    """The team that has had the fewest tokens for its weight goes first.

    Nothing is held back for a team that is idle, and it saves up little meanwhile.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._weights = weights
        self._waiting: dict[str, deque[T]] = {}
        self._served: dict[str, float] = {}
        self._floor = 0.0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def push(self, team: str, item: T) -> None:
        if team not in self._waiting:
            self._served[team] = max(self._served.get(team, 0.0), self._floor - self._slack(team))
        self._waiting.setdefault(team, deque()).append(item)

    def first(self) -> str:
        """Returns the team whose item is next."""
        return min(self._waiting, key=self._served.__getitem__)

    def is_behind(self, team: str, other: str) -> bool:
        return self._served[team] <= self._served[other]

    def pop(self) -> tuple[str, T]:
        team = self.first()
        self._floor = max(self._floor, self._served[team])
        item = self._waiting[team].popleft()
        if not self._waiting[team]:
            del self._waiting[team]
        return team, item

    def charge(self, team: str, tokens: float) -> None:
        """A request is charged its limit as it starts, and refunded what it did not use."""
        self._served[team] = self._served.get(team, 0.0) + tokens / self._weights.get(team, 1.0)

    def _slack(self, team: str) -> float:
        """A run is idle during each update, so it may catch up by about a step's tokens."""
        return _CREDIT_TOKENS / self._weights.get(team, 1.0)
