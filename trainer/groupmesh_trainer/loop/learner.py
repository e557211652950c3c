"""The learner is the trainer of one run, in that run's own ranks."""

import threading
from pathlib import Path

from groupmesh.config import Config
from groupmesh.runs.checkpoints import Checkpoint
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.checkpoint.saver import Saver
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.loop.steps import Steps
from groupmesh_trainer.trainer import Trainer


class Learner(Trainer, Steps):
    saver: Saver

    def __init__(self, config: Config, ranks: Ranks) -> None:
        super().__init__(config, ranks)
        self.stop, self.rank_count = threading.Event(), ranks.count

    def publish(self, folder: Path, version: PolicyVersion) -> PolicyVersion:
        return super().publish(folder, self.with_probe(version))

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        self.step = checkpoint.step

    def should_stop(self) -> bool:
        """Returns whether `stop` is set on any rank. Rank 0 keeps asking while it waits, so that a
        long wait times nobody out."""
        return any(self.ranks.broadcast(self._poll))

    def _poll(self) -> bool:
        self.saver.check()
        return self.stop.is_set()
