"""The learner is the trainer of one run: it counts steps, and learns from groups."""

import math
import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from groupmesh.config import Config
from groupmesh.process.hardware import engine_kind
from groupmesh.runs.checkpoints import Checkpoint
from groupmesh.v1.types_pb2 import Group, PolicyVersion
from groupmesh_trainer.data.from_groups import to_samples
from groupmesh_trainer.data.sample import Sample
from groupmesh_trainer.distributed.parts import local_part
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.loop.probe import make_probe
from groupmesh_trainer.loop.update import estimate, update
from groupmesh_trainer.trainer import Trainer


class Learner(Trainer):
    def __init__(self, config: Config, ranks: Ranks) -> None:
        super().__init__(config, ranks)
        self.step, self.stop = 0, threading.Event()
        self._latest: list[list[Sample]] = []
        probe = config.engine.probe
        self._probes = engine_kind(config.engine) != "builtin" if probe is None else probe

    @property
    def is_base_model(self) -> bool:
        return self.step == 0 and not self.config.start_from

    def learn(self, groups: Sequence[Group]) -> dict[str, float]:
        """Takes one step on the groups, and returns its metrics."""
        self.reload()
        self.step += 1
        self._latest, of_advantages = estimate(self, to_samples(groups, self.config))
        before = self._some_weights()
        metrics = update(self, self._latest, self.step) | of_advantages
        moved = self._some_weights() - before
        size = float(moved.square().mean().sqrt()) if self.is_finite() else math.nan
        return metrics | {"update_rms": size}

    def is_finite(self) -> bool:
        """Tells if the weights have a finite norm, on every rank."""
        return all(self.ranks.broadcast(self._is_finite))

    def publish(self, folder: Path, version: PolicyVersion) -> PolicyVersion:
        if self._probes:
            version.probe.CopyFrom(make_probe(self, [s for group in self._latest for s in group]))
        return super().publish(folder, version)

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        self.step = checkpoint.step

    def should_stop(self) -> bool:
        """Returns whether `stop` is set on any rank. Rank 0 keeps asking while it waits, so that a
        long wait times nobody out."""
        return any(self.ranks.broadcast(self._poll))

    def _is_finite(self) -> bool:
        parts = [local_part(parameter.detach()) for parameter in self.policy.parameters.values()]
        return bool(torch.nn.utils.get_total_norm(parts).isfinite())

    def _poll(self) -> bool:
        self.saver.check()
        return self.stop.is_set()

    def _some_weights(self) -> torch.Tensor:
        """Returns enough of the weights to tell how far a step moves them."""
        tensors = list(self.policy.parameters.values())
        chosen = tensors[:: 1 + len(tensors) // 64 * 2]
        return torch.cat([local_part(p.detach()).flatten()[:1024] for p in chosen])
