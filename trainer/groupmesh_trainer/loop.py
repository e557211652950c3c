"""The training loop. Rank 0 leads: it talks to the mesh and writes files. The others follow."""

import asyncio
import json
import logging
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from groupmesh.config import Config
from groupmesh.evaluation import Evaluator
from groupmesh.runs.checkpoints import (
    Checkpoint,
    latest_checkpoint,
    prune_checkpoints,
    versioned,
    versions,
)
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.records import RecordFile
from groupmesh.v1.training_pb2 import Batch
from groupmesh.v1.types_pb2 import Group, PolicyVersion
from groupmesh_trainer.accounting import FailureWatch, batch_metrics, ledger_line
from groupmesh_trainer.learner import Learner
from groupmesh_trainer.link import Link
from groupmesh_trainer.ranks import Ranks

log = logging.getLogger(__name__)
# Between batches, rank 0 keeps sending an empty one, so that a long wait times nobody out.
_END = b"end"


def follow(learner: Learner, ranks: Ranks) -> None:
    message = ranks.share(b"")
    if message not in (b"", _END):
        folder, step, state = json.loads(message)
        learner.restore(Checkpoint(Path(folder), step, state))
    while message != _END:
        if (message := ranks.share(b"")) not in (b"", _END):
            learner.learn(Batch.FromString(message).groups)
    ranks.leave()


def release_followers(ranks: Ranks) -> None:
    ranks.share(_END)
    ranks.leave()


class Leader:
    def __init__(
        self,
        learner: Learner,
        ranks: Ranks,
        link: Link,
        directory: RunDirectory,
        evaluator: Evaluator,
        stop: threading.Event,
    ) -> None:
        self._learner, self._ranks, self._link = learner, ranks, link
        self._directory, self._evaluator, self._stop = directory, evaluator, stop
        self._config: Config = evaluator.config
        self._failures = FailureWatch(self._config)
        self._latest_metrics: dict[str, float] = {}

        link.attach()
        chosen = latest_checkpoint(directory.checkpoints)
        choice = json.dumps([str(chosen.folder), chosen.step, chosen.state]) if chosen else ""
        ranks.share(choice.encode())
        if chosen:
            learner.restore(chosen)
            log.info("resuming from %s", chosen.folder)
        self._saved_step = learner.step
        self._metrics = RecordFile(directory.metrics, learner.step)
        self._ledger = RecordFile(directory.ledger, learner.step)
        self._evaluations = RecordFile(directory.evaluations, learner.step if chosen else -1)
        self._policy = self._publish()

    def run(self) -> bool:
        """True if the run is complete, and False if it was stopped."""
        self._evaluate()
        ended = time.monotonic()
        while self._learner.step < self._config.trainer.steps and (groups := self._next_batch()):
            ended = self._train(groups, ended)
            if self._learner.step % self._config.trainer.checkpoint_every == 0:
                self._checkpoint()
            ended += self._evaluate()
        self._checkpoint()
        self._sync()
        return not self._stop.is_set()

    def _next_batch(self) -> list[Group]:
        """Empty if the trainer has been told to stop."""
        while not self._stop.is_set():
            self._sync()
            if groups := self._link.read(self._learner.step + 1, wait_seconds=1):
                self._failures.check(groups)
                return groups
            self._ranks.share(b"")
        return []

    def _train(self, groups: Sequence[Group], previous_end: float) -> float:
        """Returns when the step ended."""
        arrived = time.monotonic()
        self._ranks.share(Batch(groups=groups).SerializeToString())
        update = self._learner.learn(groups)
        updated, step = time.monotonic(), self._learner.step
        self._sync()  # A trainer that has been fenced finds out before it writes anything.
        self._policy = self._publish()
        ended = time.monotonic()
        self._latest_metrics = {
            **update,
            **batch_metrics(groups, step, self._config),
            "wait_seconds": arrived - previous_end,
            "update_seconds": updated - arrived,
            "publish_seconds": ended - updated,
            "seconds": ended - previous_end,
        }
        self._ledger.append(*(ledger_line(group, step, self._config) for group in groups))
        self._metrics.append({"step": step, **self._latest_metrics})
        return ended

    def _sync(self) -> None:
        self._link.sync(self._policy, self._saved_step, self._latest_metrics)

    def _version(self) -> PolicyVersion:
        return PolicyVersion(
            run=self._link.run, step=self._learner.step, attempt=self._link.attempt
        )

    def _publish(self) -> PolicyVersion:
        """Also deletes the versions that no open slot can be pinned to."""
        step, parent = self._learner.step, self._directory.weights
        for old_step, old in versions(parent):
            too_old = old_step < step - self._config.rollout.max_staleness
            if too_old or old != versioned(parent, old_step, self._link.attempt):
                shutil.rmtree(old, ignore_errors=True)
        if step == 0:
            return self._version()  # The base model, which engines have already.
        folder = versioned(parent, step, self._link.attempt)
        return self._learner.policy.save(folder, self._version(), exact=False)

    def _checkpoint(self) -> None:
        step = self._learner.step
        if step == self._saved_step:
            return
        for record in (self._metrics, self._ledger, self._evaluations):
            record.make_durable()
        folder = versioned(self._directory.checkpoints, step, self._link.attempt)
        self._learner.save(folder, self._version())
        self._saved_step = step
        prune_checkpoints(folder, step, self._config.trainer.keep_checkpoints)

    def _evaluate(self) -> float:
        """If one is due. Returns the time that it took."""
        step, every = self._learner.step, self._config.eval.every
        due = every and (step % every == 0 or step == self._config.trainer.steps)
        if not due or self._evaluations.last_step == step:
            return 0.0
        started, loop = time.monotonic(), self._link.loop
        job = loop.create_task(self._evaluator.evaluate(self._policy))
        while not loop.run_until_complete(asyncio.wait([job], timeout=1))[0]:
            self._ranks.share(b"")
            if self._stop.is_set():
                job.cancel()
        if not job.cancelled():
            self._evaluations.append(job.result())
        return time.monotonic() - started
