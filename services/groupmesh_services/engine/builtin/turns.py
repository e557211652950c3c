"""Which team's waiting requests an engine takes next, and whose row makes room. No torch."""

import time
from collections import Counter, deque
from collections.abc import Sequence

from groupmesh_services.engine.builtin.job import Job

# A run is idle during each update, so it may catch up by this much of the engine's time.
_CREDIT_SECONDS = 0.5
# A team that was here so lately is likely to come again.
_RECENT_SECONDS = 30
# A team with no row waits this long for room, and then takes it even from a single row.
_PATIENCE_SECONDS = 2


class Turns:
    """Teams share the engine's time by their weights, and each one's requests keep their order.

    A team pays for its own prefill. A decoding step serves every row in it, so the team that has
    had least pays for it. A team that is ahead of one with rows starts nothing new.
    """

    def __init__(self) -> None:
        self._queues: dict[str, deque[Job]] = {}
        self._served: dict[str, float] = {}
        self._weights: dict[str, float] = {}
        self._seen: dict[str, float] = {}
        self._floor = 0.0

    def __len__(self) -> int:
        return sum(map(len, list(self._queues.values())))

    def push(self, job: Job, *, first: bool = False) -> None:
        team, self._weights[job.team] = job.team, job.weight
        self._served[team] = max(
            self._served.get(team, 0), self._floor - _CREDIT_SECONDS / job.weight
        )
        self._seen[team] = job.queued_at = time.monotonic()
        queue = self._queues.setdefault(team, deque())
        queue.insert(0 if first else len(queue), job)

    def queue_of(self, team: str) -> deque[Job]:
        return self._queues.get(team, deque())

    def next_team(self, running: Sequence[Job]) -> str | None:
        self._queues = {team: jobs for team, jobs in self._queues.items() if jobs}
        team = min(self._queues, key=self._served.__getitem__, default=None)
        if team is None or any(self._served[job.team] < self._served[team] for job in running):
            return None
        return team

    def has_rivals(self, team: str) -> bool:
        since = time.monotonic() - _RECENT_SECONDS
        return any(seen > since for other, seen in self._seen.items() if other != team)

    def charge_prefill(self, team: str, seconds: float) -> None:
        self._floor = max(self._floor, self._served[team])
        self._served[team] += seconds / self._weights[team]

    def charge_step(self, running: Sequence[Job], seconds: float) -> None:
        teams = {job.team for job in running}
        self._seen |= dict.fromkeys(teams, time.monotonic())
        self.charge_prefill(min(teams, key=self._served.__getitem__), seconds)

    def to_preempt(self, job: Job, running: Sequence[Job], joining: int) -> Job | None:
        """Returns the longest row of the team that most exceeds its share of the rows."""
        rows = Counter(other.team for other in running)
        own = rows.pop(job.team, 0) + joining
        if not rows:
            return None
        team = max(rows, key=lambda name: rows[name] / self._weights[name])
        is_over = rows[team] / self._weights[team] > (own + 1) / job.weight
        is_starved = not own and time.monotonic() - job.queued_at > _PATIENCE_SECONDS
        theirs = (other for other in reversed(running) if other.team == team)
        return max(theirs, key=lambda other: other.full_length) if is_over or is_starved else None
