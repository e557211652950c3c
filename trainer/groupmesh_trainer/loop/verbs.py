"""What a run's loop needs of a trainer, be it in this process or the mesh's shared one."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from groupmesh.config import Config
from groupmesh.config.algorithm import Algorithm
from groupmesh_trainer.algorithms import Totals
from groupmesh_trainer.data.sample import Column, Sample
from groupmesh_trainer.objective import Metrics


class Verbs(Protocol):
    """`Trainer` says what each of these does."""

    config: Config
    dtype: str

    def forward(
        self,
        samples: Sequence[Sample],
        *,
        reference: bool = False,
        greedy: bool = False,
        critic: bool = False,
    ) -> list[Column]: ...

    def forward_backward(
        self,
        samples: Sequence[Sample],
        algorithm: Algorithm,
        totals: Totals,
        *,
        critic: bool = False,
    ) -> Metrics: ...

    def optim_step(self, learning_rate: float, *, critic: bool = False) -> float: ...

    def some_weights(self) -> Tensor: ...
