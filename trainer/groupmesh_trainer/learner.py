"""The weights and optimizer that every rank holds, and how they are saved and restored."""

from collections.abc import Sequence
from pathlib import Path

from groupmesh.config import Config
from groupmesh.models.weights import read_weights
from groupmesh.runs.checkpoints import Checkpoint, commit_checkpoint
from groupmesh.v1.types_pb2 import Group, PolicyVersion
from groupmesh_trainer.episodes import to_episodes
from groupmesh_trainer.optimizer import Optimizer
from groupmesh_trainer.plugins import load_plugins
from groupmesh_trainer.policy import Policy
from groupmesh_trainer.ranks import Ranks
from groupmesh_trainer.update import Updater


class Learner:
    """There is no random state to save: dropout is off, and shuffles are seeded by the step."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        load_plugins(config.algorithm)
        self._config = config
        self.policy = Policy(config, ranks.device)
        self.optimizer = Optimizer(self.policy, config.trainer, ranks)
        self._updater = Updater(self.policy, self.optimizer, config, ranks)
        self.step = 0

    def learn(self, groups: Sequence[Group]) -> dict[str, float]:
        self.step += 1
        return self._updater.update(to_episodes(groups, self._config), self.step)

    def save(self, folder: Path, version: PolicyVersion) -> None:
        self.policy.save(folder / "weights", version, exact=True)
        state = self.optimizer.save(folder / "optimizer.safetensors")
        commit_checkpoint(folder, self.step, state)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.policy.restore(read_weights(checkpoint.policy))
        self.optimizer.restore(checkpoint.folder / "optimizer.safetensors", checkpoint.state)
        self.step = checkpoint.step
