"""One adapter's work on the device, in pieces between which other teams have their turn."""

from collections.abc import Sequence

import torch

from groupmesh.config import Config
from groupmesh.config.algorithm import Algorithm
from groupmesh.memory.sizing import default_micro_batch_tokens
from groupmesh.v1.adapters_pb2 import AdamSettings
from groupmesh_trainer.algorithms import Totals
from groupmesh_trainer.algorithms.sums import SumLoss
from groupmesh_trainer.data import batching
from groupmesh_trainer.data.sample import Column, Sample
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.objective import Metrics
from groupmesh_trainer.shared.base import Base
from groupmesh_trainer.trainer import Trainer


class SharedAdapter(Trainer):
    """It is the trainer that a run would have alone, around weights that others use too."""

    def __init__(self, config: Config, base: Base) -> None:
        changes = {"model": str(base.folder), "dtype": base.description.dtype}
        super().__init__(config.model_copy(update=changes), Ranks(base.device), base.model)

    @property
    def holds_a_gpu(self) -> bool:
        return self.policy.device.type != "cpu" and not self.policy.offload.is_away

    def pieces(self, samples: list[Sample]) -> list[list[Sample]]:
        """Returns micro-batches. A config may make them smaller than the default, and no larger."""
        policy, settings = self.policy, self.config.trainer
        prompt = max((len(b.prompt) for sample in samples for b in sample.branches), default=0)
        most = default_micro_batch_tokens(prompt, policy.device.type, policy.dtype.itemsize)
        return batching.by_tokens(
            samples, min(settings.micro_batch_tokens or most, most), policy.packed
        )

    def add_run_loss(
        self, piece: list[Sample], algorithm: Algorithm, totals: Totals, critic: bool
    ) -> Metrics:
        return self._forward_backward(piece, algorithm, totals, critic)

    def add_sum(self, piece: Sequence[Sample], loss: SumLoss) -> tuple[list[Column], float]:
        """Adds the loss's gradient, and returns the samples' logprobs and the loss."""
        self._reload()
        if not self.optimizer.is_accumulating:
            self.optimizer.clear()
        self.optimizer.is_accumulating = True
        log_probs = self.policy.log_probs(piece)[0]
        self.optimizer.accumulate(total := sum_of(loss, piece, log_probs))
        parts = log_probs.detach().cpu().split(list(map(len, piece)))
        return [part.tolist() for part in parts], float(total.detach())

    def step(self, learning_rate: float, critic: bool, adam: AdamSettings | None) -> float:
        return self._optim_step(learning_rate, critic, adam)

    def discard_gradient(self) -> None:
        for _, optimizer in self.models:
            optimizer.is_accumulating = False


def sum_of(loss: SumLoss, samples: Sequence[Sample], log_probs: torch.Tensor) -> torch.Tensor:
    own = [sample.columns for sample in samples]
    names = ("weights", *loss.columns)
    return loss(log_probs, {n: log_probs.new_tensor([x for c in own for x in c[n]]) for n in names})
