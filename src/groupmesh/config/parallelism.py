"""How a number of ranks divides a model. Nodes come and go, so any number of them has a layout."""

import math
from dataclasses import dataclass

from groupmesh.config.schema import TrainerSettings


@dataclass(frozen=True)
class Layout:
    """The ranks form a grid of replicas x shards x tensor."""

    #: Copies of the model, whose gradients are added up.
    replicas: int
    #: Within a copy, FSDP splits each weight among so many ranks, each with samples of its own.
    shards: int = 1
    #: So many neighbours split each layer's matmuls, and take the same samples.
    tensor: int = 1
    #: So many neighbours each have other experts.
    experts: int = 1

    @classmethod
    def of(cls, settings: TrainerSettings, ranks: int) -> "Layout":
        """Where a size does not divide the ranks, it takes the largest of its factors that does."""
        if not settings.shard:
            return cls(ranks)
        copy = math.gcd(settings.shard_size or ranks, ranks)
        tensor, experts = (
            math.gcd(size, copy) for size in (settings.tensor_parallel, settings.expert_parallel)
        )
        return cls(ranks // copy, copy // tensor, tensor, experts)

    @property
    def data(self) -> int:
        """Counts the shares into which a batch is split."""
        return self.replicas * self.shards

    def __str__(self) -> str:
        grid = f"{self.replicas} replicas x {self.shards} shards x {self.tensor} tensor-parallel"
        return grid + f", with experts split {self.experts} ways" * (self.experts > 1)
