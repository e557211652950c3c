"""Rank 0 leads a run: it talks to the mesh, drives the learner and writes the records."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from groupmesh.data.slots import Progress
from groupmesh.data.snapshot import IndexedSnapshot
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.formats import object_store
from groupmesh.process import tracing
from groupmesh.process.hardware import shares_gpu
from groupmesh.runs.changes import record_changes
from groupmesh.runs.checkpoints import versioned, versions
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
from groupmesh_trainer.loop.evaluations import Evaluations
from groupmesh_trainer.loop.link import Link
from groupmesh_trainer.loop.reference_answers import ReferenceAnswers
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
        self._directory, self._config = directory, evaluator.config
        self._failures = FailureWatch(self._config)
        self._takes_turns = shares_gpu(self._config)
        self._latest_metrics: dict[str, float] = {}
        self._stopping = self._is_unevaluated = False

        self._uploads = RecordUploads(directory, link.attach(), link.attempt)
        if chosen := take_over(directory, link.attempt):
            learner.restore(chosen)
            log.info("resuming from %s", chosen.folder)
        if not learner.is_finite():
            source = chosen.folder if chosen else "start_from"
            raise UserError(f"{source}: its weights are not finite. Start from an earlier step")
        self._now = Progress(
            self._config, step := learner.step, chosen.passed_over if chosen else ()
        )
        # At the last checkpoint that was begun, and at the last that was committed.
        self._saving = self._saved = self._now
        if self._now.passed_over and self._config.data.curriculum:
            raise UserError(
                "data.curriculum: the run has slots that it passed over. "
                "Train some steps with rollout.take=in_order first"
            )
        self._metrics = RecordFile(directory.metrics, step)
        self._ledger = RecordFile(directory.ledger, step)
        self._curriculum = None
        if self._config.data.curriculum:
            rows, ledger = IndexedSnapshot(directory.train_rows), read_record(directory.ledger)
            self._curriculum = Curriculum(directory.read(), rows, ledger, step)
        self._by_source = SourceMetrics(self._config)
        self._references = ReferenceAnswers(
            self._config, directory.train_rows, evaluator.reward, link
        )
        self._evaluations = Evaluations(evaluator, link, directory, step if chosen else -1)
        roll_back(directory.eval_episodes, step)
        record_changes(directory, step)
        self._episodes = EpisodeWriter(directory.episodes, step, self._config.episodes_mb * 2**20)
        self._trackers = Trackers(self._config, directory.root)
        for _, folder in versions(directory.weights):
            object_store.remove(folder)
        self._uploads.now()
        self._uploads.drop_earlier()
        self._published: dict[int, Path] = {}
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
        self._collect(wait=True)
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
        return self._learner.step >= self._config.trainer.steps or self._evaluations.has_stalled

    def _should_stop(self) -> bool:
        self._stopping = self._learner.should_stop()
        return self._stopping

    def _next_batch(self) -> list[Group]:
        """Waits for the next step's groups, and returns none if the trainer is told to stop."""
        while not self._should_stop():
            self._sync()
            self._collect(wait=False)
            if groups := self._link.read(self._now, wait_seconds=1):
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
                self._now = self._now.after([group.slot for group in groups])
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
        first = (step - 1) * len(groups)
        lines = [
            ledger_line(group, step, self._config)
            | ({} if place == group.slot else {"place": place})
            for place, group in enumerate(groups, first)
        ]
        if self._curriculum:
            self._curriculum.advance(step, lines)
        if is_finite:  # Sampling goes on while the records are written.
            self._sync()
        self._latest_metrics |= self._references.metrics_for(self._latest_metrics)
        self._episodes.write(step, groups)
        self._trackers.send(step, self._latest_metrics)
        self._ledger.append(*lines)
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
            self._saved = self._saving
        rows = self._curriculum.chosen if self._curriculum else {}
        self._link.sync(self._policy, self._now, self._saved, self._latest_metrics, rows)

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
        """Publishes the weights, and deletes the versions that nothing can be sampling from."""
        for step in [step for step in self._published if step < self._now.oldest_weights]:
            if step != self._evaluations.step:
                object_store.remove(self._published.pop(step))
        if self._learner.is_base_model:
            return self._version()  # Engines have it already.
        folder = versioned(self._directory.weights, self._learner.step, self._link.attempt)
        self._published[self._learner.step] = folder
        return self._learner.publish(folder, self._version())

    def _checkpoint(self) -> None:
        step = self._learner.step
        if step == self._saving.step:
            return
        # No checkpoint may pass an evaluation that is missing, or a resume would never make it.
        self._collect(wait=True)
        if self._is_unevaluated:
            return
        for record in (self._metrics, self._ledger, self._evaluations.record):
            record.make_durable()
        self._uploads.now()
        self._learner.save(
            versioned(self._directory.checkpoints, step, self._link.attempt),
            self._version(),
            self._now.passed_over,
        )
        # Saving began by waiting for the one before.
        self._saved, self._saving = self._saving, self._now

    def _evaluate(self) -> float:
        """Begins an evaluation if one is due, and returns the seconds for which training waits."""
        step, evaluations, started = self._learner.step, self._evaluations, time.monotonic()
        if not evaluations.is_due(step):
            return 0.0
        self._collect(wait=True)
        self._hand_over()
        if evaluations.may_overlap:  # These weights may turn out to be the best.
            self._checkpoint()
        evaluations.start(self._policy)
        if not evaluations.may_overlap:
            self._collect(wait=True)
            if evaluations.is_best(step):
                self._checkpoint()
        return time.monotonic() - started

    def _collect(self, *, wait: bool) -> None:
        step = self._evaluations.step
        if result := self._evaluations.collect(self._should_stop if wait else None):
            self._uploads.now()
            self._trackers.send(self._learner.step, tracked_figures(result))
        elif wait and step is not None and step < self._learner.step:
            self._is_unevaluated = True
