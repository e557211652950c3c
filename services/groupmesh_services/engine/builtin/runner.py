"""What the scheduler needs from a model."""

from collections.abc import Collection, Sequence
from typing import Protocol

from torch import Tensor

from groupmesh.models.weights import Adapter, Weights
from groupmesh_services.engine.builtin.job import Job
from groupmesh_services.engine.policies import Key


class ModelRunner(Protocol):
    """Holds a batch of rows. Logits are [rows, vocabulary], for each row's next token."""

    @property
    def prefilled_tokens(self) -> int:
        """Counts the prompts' tokens that were computed."""

    @property
    def parameters_in_model(self) -> Collection[str]:
        """Names the parameters that must be on the device in the transformers model itself."""

    @property
    def path(self) -> str:
        """Says in a few words what computes a step."""

    def load(self, weights: Weights) -> None:
        """Loads a whole model's weights. The runner must hold no others."""

    def unload(self) -> None:
        """Drops the weights and the adapters."""

    def attach(self, key: Key, adapter: Adapter) -> None:
        """Applies the adapter, on top of the whole model, to jobs whose weights have this key."""

    def detach(self, key: Key) -> None:
        """Drops an adapter, which no row may be using."""

    def to_prefill(self, job: Job) -> int:
        """Returns how many of the prompt's tokens are not cached."""

    def add(self, jobs: Sequence[Job]) -> Tensor:
        """Prefills a new row for each job, and returns the logits of the new rows."""

    def score(self, jobs: Sequence[Job]) -> Tensor:
        """Returns the logprobs of the prompts' last `to_score` tokens, flat, and adds no row."""

    def step(self, tokens: Sequence[int]) -> Tensor:
        """Extends every row by one token."""

    def routing(self) -> list[int] | None:
        """Returns each row's `routing_hashes` for its latest logits, or 0 after a prefill. It is
        None unless the runner watches a mixture of experts."""

    def keep(self, rows: Sequence[int]) -> None:
        """Keeps only these rows, in this order."""

    def clear(self) -> None:
        """Drops every row and cache."""

    def cache_bytes(self) -> int:
        """Returns the size of the KV caches. Any thread may call it."""
