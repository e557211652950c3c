"""Rank 0 leads a run: it talks to the mesh, drives the learner and writes the records."""

import logging
import math
import time
from collections.abc import Sequence
from concurrent import futures
from contextlib import closing
from pathlib import Path

from groupmesh.data.snapshot import IndexedSnapshot
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.formats import object_store
from groupmesh.process import tracing
from groupmesh.process.hardware import shares_gpu
from groupmesh.runs.changes import record_changes
from groupmesh.runs.checkpoints import versioned, versions
from groupmesh.runs.curves import best_step, has_stalled, is_evaluated, is_new_curve
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.episodes import EpisodeWriter
from groupmesh.runs.eval_episodes import roll_back
from groupmesh.runs.eval_figures import tracked_figures
from groupmesh.runs.evaluation import Evaluator
from groupmesh.runs.mirror import RecordUploads, take_over
from groupmesh.runs.records import RecordFile, read_record
from groupmesh.v1.types_pb2 import Group, PolicyVersion
from groupmesh_trainer.loop.accounting import FailureWatch, SourceMetrics, ledger_line
from groupmesh_trainer.loop.curriculum import Curriculum
from groupmesh_trainer.loop.link import Link
from groupmesh_trainer.loop.steps import Steps
from groupmesh_trainer.loop.trackers import Trackers

log = logging.getLogger(__name__)


def lead(learner: Steps, link: Link, directory: RunDirectory, agent_loop: str, reward: str) -> bool:
    """Trains, and returns True if the run is complete or False if it was stopped."""
    run = directory.read()
    places = directory.eval_rows, agent_loop, reward, directory.eval_episodes
    evaluator = Evaluator(learner.config, *places, run.code, link.run)
    with closing(Leader(learner, link, directory, evaluator)) as leader:
        return leader.run()


class Leader:
    def __init__(
        self, learner: Steps, link: Link, directory: RunDirectory, evaluator: Evaluator
    ) -> None:
        self._learner, self._link = learner, link
        self._directory, self._evaluator, self._config = directory, evaluator, evaluator.config
        self._failures = FailureWatch(self._config)
        self._takes_turns = shares_gpu(self._config)
        self._latest_metrics: dict[str, float] = {}
        self._stopping = False

        self._uploads = RecordUploads(directory, link.attach(), link.attempt)
        if chosen := take_over(directory, link.attempt):
            learner.restore(chosen)
            log.info("resuming from %s", chosen.folder)
        if not learner.is_finite():
            source = chosen.folder if chosen else "start_from"
            raise UserError(f"{source}: its weights are not finite. Start from an earlier step")
        # The step of the last checkpoint that was begun, and of the last that was committed.
        self._saving_step = self._saved_step = step = self._learner.step
        self._metrics = RecordFile(directory.metrics, step)
        self._ledger = RecordFile(directory.ledger, step)
        self._curriculum = None
        if self._config.data.curriculum:
            rows, ledger = IndexedSnapshot(directory.train_rows), read_record(directory.ledger)
            self._curriculum = Curriculum(directory.read(), rows, ledger, step)
        self._by_source = SourceMetrics(self._config)
        self._evaluations = RecordFile(directory.evaluations, step if chosen else -1)
        self._results = list(read_record(directory.evaluations))
        roll_back(directory.eval_episodes, step)
        record_changes(directory, step)
        self._episodes = EpisodeWriter(directory.episodes, step, self._config.episodes_mb * 2**20)
        self._trackers = Trackers(self._config, directory.root)
        for _, folder in versions(directory.weights):
            object_store.remove(folder)
        self._uploads.now()
        self._uploads.drop_earlier()
        self._published: list[Path] = []
        self._policy, self._published_step = PolicyVersion(), -1
        self._hand_over()

    def run(self) -> bool:
        self._evaluate()
        ended = time.monotonic()
        while not self._is_over() and (groups := self._next_batch()):
            ended = self._train(groups, ended)
            if self._learner.step % self._config.trainer.checkpoint_every == 0:
                self._checkpoint()
            ended += self._evaluate()
        self._checkpoint()
        self._learner.saver.wait()
        self._uploads.now()
        if not self._stopping:
            self._sync()
        return not self._stopping

    def close(self) -> None:
        self._trackers.close()
        for record in (self._metrics, self._ledger, self._evaluations):
            record.close()

    def _is_over(self) -> bool:
        if self._learner.step >= self._config.trainer.steps:
            return True
        patience = self._config.eval.patience
        return bool(patience and has_stalled(self._results, self._evaluator.curve, patience))

    def _should_stop(self) -> bool:
        self._stopping = self._learner.should_stop()
        return self._stopping

    def _next_batch(self) -> list[Group]:
        """Waits for the next step's groups, and returns none if the trainer is told to stop."""
        while not self._should_stop():
            self._sync()
            if groups := self._link.read(self._learner.step + 1, wait_seconds=1):
                self._failures.check(groups)
                return groups
        return []

    def _train(self, groups: Sequence[Group], previous_end: float) -> float:
        """Trains one step, publishes and records it, and returns the time at which it ended."""
        arrived, step = time.monotonic(), self._learner.step + 1
        attributes = {"groupmesh.run": self._link.run, "groupmesh.step": step}
        with tracing.span("train step", "", attributes, [g.traceparent for g in groups]):
            self._set_engines(asleep=True)
            update = self._learner.learn(groups)
            updated = time.monotonic()
            self._sync()  # A trainer that has been fenced finds out before it writes anything.
            if is_finite := math.isfinite(update["update_rms"]):
                self._announce()
        ended = time.monotonic()
        self._latest_metrics = {
            **self._by_source.with_sources(update, groups, step),
            "ranks": self._learner.rank_count,
            "wait_seconds": arrived - previous_end,
            "update_seconds": updated - arrived,
            "publish_seconds": ended - updated,
            "seconds": ended - previous_end,
        }
        self._episodes.write(step, groups)
        self._trackers.send(step, self._latest_metrics)
        self._ledger.append(*(lines := [ledger_line(g, step, self._config) for g in groups]))
        if self._curriculum:
            self._curriculum.advance(step, lines)
        self._metrics.append({"step": step, **self._latest_metrics})
        self._uploads.soon()
        if not is_finite:  # The step is recorded first, for `doctor` to read.
            self._uploads.now()
            self._learner.saver.wait()
            raise GroupmeshError(
                f"step {step} made the weights not finite, so they were not saved. Lower "
                f"trainer.learning_rate from {self._config.trainer.learning_rate:g}, and resume"
            )
        return ended

    def _set_engines(self, *, asleep: bool) -> None:
        if self._takes_turns:
            if not asleep:
                self._learner.offload()
            self._link.set_engines(asleep)

    def _sync(self) -> None:
        if self._learner.saver.check():
            self._saved_step = self._saving_step
        saved = min(self._saved_step, self._policy.step)
        rows = self._curriculum.chosen if self._curriculum else {}
        self._link.sync(self._policy, saved, self._latest_metrics, rows)

    def _version(self) -> PolicyVersion:
        return PolicyVersion(
            run=self._link.run, step=self._learner.step, attempt=self._link.attempt
        )

    def _announce(self) -> None:
        """Moves the run on to the new step. Supervised steps sample nothing, so they publish only
        for an evaluation and at the end. In between, the version names the last weights."""
        step, config = self._learner.step, self._config
        if config.algorithm.is_supervised and step < config.trainer.steps:
            self._policy.step = step
        else:
            self._hand_over()

    def _hand_over(self) -> None:
        """Lets the engines sample from the present weights."""
        if self._published_step != self._learner.step:
            self._policy, self._published_step = self._publish(), self._learner.step
            self._set_engines(asleep=False)

    def _publish(self) -> PolicyVersion:
        """Publishes the weights, and deletes the version to which no open slot can be pinned."""
        if len(self._published) > self._config.rollout.max_staleness:
            object_store.remove(self._published.pop(0))
        if self._learner.is_base_model:
            return self._version()  # Engines have it already.
        folder = versioned(self._directory.weights, self._learner.step, self._link.attempt)
        self._published.append(folder)
        return self._learner.publish(folder, self._version())

    def _checkpoint(self) -> None:
        step = self._learner.step
        if step == self._saving_step:
            return
        for record in (self._metrics, self._ledger, self._evaluations):
            record.make_durable()
        self._uploads.now()
        self._learner.save(
            versioned(self._directory.checkpoints, step, self._link.attempt), self._version()
        )
        # Saving began by waiting for the one before.
        self._saved_step, self._saving_step = self._saving_step, step

    def _evaluate(self) -> float:
        """Evaluates the policy if an evaluation is due, and returns the seconds that it took."""
        step, settings = self._learner.step, self._config.eval
        due = settings.is_due(step, self._config.trainer.steps)
        due = due or bool(settings.every and is_new_curve(self._results, self._evaluator.curve))
        if not due or is_evaluated(self._results, step, self._evaluator.curve):
            return 0.0
        started = time.monotonic()
        self._hand_over()
        job = self._link.start(self._evaluator.evaluate(self._policy))
        while not (job.cancelled() or futures.wait([job], timeout=1).done):
            if self._should_stop():
                job.cancel()
        if not job.cancelled():
            self._evaluations.append(result := job.result())
            self._results.append(result)
            self._uploads.now()
            self._trackers.send(step, tracked_figures(result))
            if best_step(self._results) == step:
                self._checkpoint()
        return time.monotonic() - started
