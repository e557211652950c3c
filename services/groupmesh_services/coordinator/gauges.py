"""The coordinator's Prometheus metrics, read from Redis at each scrape."""

import time

import grpc
from prometheus_client import Gauge
from redis.exceptions import RedisError

from groupmesh.server.statuses import Refusal
from groupmesh_services.coordinator.state import State

_DEPTH = Gauge("groupmesh_queue_depth", "Slots that wait or are leased", ["run", "queue"])
_AGE = Gauge(
    "groupmesh_queue_age_seconds",
    "Since a scrape first saw its lowest slot there",
    ["run", "queue"],
)
_REDIS_FULL = Gauge("groupmesh_redis_out_of_memory", "1 while Redis refuses writes")
_STEP = Gauge("groupmesh_run_step", "Steps trained", ["run"])
_OF_A_STEP = {
    "reward_mean": Gauge("groupmesh_run_reward", "Of the last step", ["run"]),
    "seconds": Gauge("groupmesh_run_step_seconds", "Of the last step", ["run"]),
    "staleness_max": Gauge("groupmesh_run_staleness", "Of the last step's oldest sample", ["run"]),
    "logprob_gap": Gauge("groupmesh_run_logprob_gap", "Of the last step", ["run"]),
}


class Gauges:
    def __init__(self, state: State) -> None:
        self._state = state
        self._since: dict[tuple[str, str, int], float] = {}

    async def refresh(self) -> None:
        store, found = self._state.store, []
        try:
            _REDIS_FULL.set(await store.is_full())
            for team in self._state.registry.teams():
                for name in await store.active_runs(team.name):
                    found.append((await store.get(name), await store.queued(name)))
        except RedisError as error:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, f"Redis: {error}") from error
        for gauge in (_DEPTH, _AGE, _STEP, *_OF_A_STEP.values()):
            gauge.clear()
        now, before, self._since = time.monotonic(), self._since, {}
        for run, queues in found:
            if run is None:
                continue
            _STEP.labels(run.name).set(run.step)
            for key in _OF_A_STEP.keys() & run.metrics.keys():
                _OF_A_STEP[key].labels(run.name).set(run.metrics[key])
            for queue, slots in queues.items():
                head = (run.name, queue, min(slots, default=-1))
                self._since[head] = before.get(head, now) if slots else now
                _DEPTH.labels(run.name, queue).set(len(slots))
                _AGE.labels(run.name, queue).set(now - self._since[head])
