"""Keeps requests from an engine that answers its checks and fails its work. No I/O."""

_FAILURES = 3
_FIRST_SECONDS, _LONGEST_SECONDS = 2.0, 60.0


class Breaker:
    """Three failures in a row open it. When its time is up, one more opens it for twice as long."""

    def __init__(self) -> None:
        self._failures = 0
        self._seconds = _FIRST_SECONDS
        self._open_until = float("-inf")

    def is_open(self, now: float) -> bool:
        return now < self._open_until

    def succeeded(self) -> None:
        self._failures, self._seconds = 0, _FIRST_SECONDS

    def failed(self, now: float) -> None:
        self._failures += 1
        if self._failures >= _FAILURES and not self.is_open(now):
            self._open_until = now + self._seconds
            self._seconds = min(2 * self._seconds, _LONGEST_SECONDS)
