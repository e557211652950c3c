"""Which engine takes a request. No I/O."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager


class Router:
    """Least in-flight requests, except that a session stays where its prompt is cached."""

    def __init__(self, engines: Iterable[str], max_sessions: int = 100_000) -> None:
        self.in_flight = dict.fromkeys(engines, 0)
        self._sessions: OrderedDict[str, str] = OrderedDict()
        self._max_sessions = max_sessions

    @contextmanager
    def route(self, session: str, avoid: Collection[str] = ()) -> Iterator[str]:
        """The request counts as in flight until the block ends, however it ends."""
        engine = self._sessions.pop(session, None)
        if engine is None or engine in avoid:
            candidates = (e for e in self.in_flight if e not in avoid)
            engine = min(candidates, key=self.in_flight.__getitem__)
        if session:
            self._sessions[session] = engine
            if len(self._sessions) > self._max_sessions:
                self._sessions.popitem(last=False)
        self.in_flight[engine] += 1
        try:
            yield engine
        finally:
            self.in_flight[engine] -= 1
