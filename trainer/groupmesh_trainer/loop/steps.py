"""Counts a run's steps, and learns from groups with a trainer's verbs."""

import threading
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from groupmesh.process.hardware import engine_kind
from groupmesh.runs.checkpoints import Checkpoint
from groupmesh.v1.types_pb2 import Group, PolicyVersion
from groupmesh_trainer.data.from_groups import to_samples
from groupmesh_trainer.data.sample import Sample
from groupmesh_trainer.loop.probe import make_probe
from groupmesh_trainer.loop.update import estimate, update
from groupmesh_trainer.loop.verbs import Verbs


class Saving(Protocol):
    def check(self) -> bool: ...

    def wait(self) -> None: ...


class Steps(Verbs):
    """The leader drives one of these."""

    step = 0
    #: Once it is set, the leader ends its step, saves and returns.
    stop: threading.Event
    rank_count = 1
    saver: Saving
    _latest: Sequence[list[Sample]] = ()

    @property
    def is_base_model(self) -> bool:
        return self.step == 0 and not self.config.start_from

    def learn(self, groups: Sequence[Group]) -> dict[str, float]:
        """Takes one step on the groups, and returns its metrics."""
        self.step += 1
        self._latest = ()  # So that two steps' samples are never held.
        self._latest, of_advantages = estimate(self, to_samples(groups, self.config))
        before = self.some_weights()
        metrics = update(self, self._latest, self.step) | of_advantages
        moved = self.some_weights() - before
        return metrics | {"update_rms": float(moved.square().mean().sqrt())}

    def is_finite(self) -> bool:
        return bool(self.some_weights().isfinite().all())

    def with_probe(self, version: PolicyVersion) -> PolicyVersion:
        engine = self.config.engine
        if engine_kind(engine) != "builtin" if engine.probe is None else engine.probe:
            version.probe.CopyFrom(make_probe(self, [s for group in self._latest for s in group]))
        return version

    @abstractmethod
    def publish(self, folder: Path, version: PolicyVersion) -> PolicyVersion: ...

    @abstractmethod
    def save(
        self, folder: Path, version: PolicyVersion, passed_over: Sequence[int] = ()
    ) -> None: ...

    @abstractmethod
    def restore(self, checkpoint: Checkpoint) -> None: ...

    @abstractmethod
    def offload(self) -> None: ...

    @abstractmethod
    def should_stop(self) -> bool: ...
