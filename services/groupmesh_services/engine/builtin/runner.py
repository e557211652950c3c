"""What the scheduler needs from a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from groupmesh.models.weights import Weights
from groupmesh_services.engine.builtin.job import Job


class Runner(Protocol):
    """Holds a batch of rows. Logits are [rows, vocabulary], for each row's next token."""

    prefilled_tokens: int

    def load(self, weights: Weights) -> None:
        """Rows go on under the new weights."""

    def to_prefill(self, job: Job) -> int:
        """How many of its tokens are not cached."""

    def add(self, jobs: Sequence[Job]) -> Tensor:
        """Appends a row for each, and returns the logits of the new rows."""

    def step(self, tokens: Sequence[int]) -> Tensor:
        """Extends every row by one token."""

    def keep(self, rows: Sequence[int]) -> None:
        """Leaves these rows, in this order."""

    def clear(self) -> None:
        """Drops every row and cache."""

    def cache_bytes(self) -> int:
        """Any thread may call this."""
