"""What the scheduler needs from a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from groupmesh.models.weights import Weights

TokenIds = tuple[int, ...]


class Runner(Protocol):
    """Holds a batch of rows. Logits are [rows, vocabulary], for each row's next token."""

    def load(self, weights: Weights) -> None:
        """Called only while there are no rows."""

    def add(self, prompts: Sequence[TokenIds]) -> Tensor:
        """Appends a row for each prompt, and returns the logits of the new rows."""

    def step(self, tokens: Sequence[int]) -> Tensor:
        """Extends every row by one token."""

    def keep(self, rows: Sequence[int]) -> None:
        """Leaves these rows, in this order."""
