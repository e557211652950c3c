"""Evaluates a run's weights when that is due, and records the results."""

from collections.abc import Callable
from concurrent import futures
from typing import Any

from groupmesh.process.hardware import gpu_ids, shares_gpu
from groupmesh.runs.curves import best_step, has_stalled, is_evaluated, is_new_curve
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.evaluation import Evaluator
from groupmesh.runs.records import Line, RecordFile, read_record
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.loop.link import Link


class Evaluations:
    """At most one runs at a time."""

    def __init__(
        self, evaluator: Evaluator, link: Link, directory: RunDirectory, last_step: int
    ) -> None:
        self._evaluator, self._link, self._config = evaluator, link, evaluator.config
        self.record = RecordFile(directory.evaluations, last_step)
        self._results = list(read_record(directory.evaluations))
        self._job: futures.Future[Any] | None = None
        #: Of the weights that are being evaluated.
        self.step: int | None = None
        config = self._config
        # An engine holds one set of whole weights, and patience needs each result at once.
        has_room = config.rollout.max_staleness or (gpu_ids() and not shares_gpu(config))
        self.may_overlap = bool(has_room and config.trainer.lora and not config.eval.patience)

    @property
    def has_stalled(self) -> bool:
        patience = self._config.eval.patience
        return bool(patience and has_stalled(self._results, self._evaluator.curve, patience))

    def is_due(self, step: int) -> bool:
        if not (settings := self._config.eval).is_scheduled:  # It may have no held-out rows.
            return False
        curve = self._evaluator.curve
        needs_start = settings.every and self.step is None and is_new_curve(self._results, curve)
        is_due = settings.is_due(step, self._config.trainer.steps) or needs_start
        return bool(is_due and not is_evaluated(self._results, step, curve))

    def is_best(self, step: int) -> bool:
        return best_step(self._results) == step

    def start(self, policy: PolicyVersion) -> None:
        (own := PolicyVersion()).CopyFrom(policy)
        self._job, self.step = self._link.start(self._evaluator.evaluate(own)), policy.step

    def collect(self, should_stop: Callable[[], bool] | None = None) -> Line | None:
        """Records and returns a result that has come. With `should_stop`, it waits for one."""
        job = self._job
        while job and should_stop and not (job.cancelled() or futures.wait([job], timeout=1).done):
            if should_stop():
                job.cancel()
        if not job or not job.done():
            return None
        self._job = self.step = None
        if job.cancelled():
            return None
        self.record.append(result := job.result())
        self._results.append(result)
        return dict(result)

    def close(self) -> None:
        if self._job:
            self._job.cancel()
        self.record.close()
