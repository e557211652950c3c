"""A sample is all that the trainer knows of its data: token ids, and values for each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from groupmesh.vision.patches import Token

Column = Sequence[float]


class Constraint(NamedTuple):
    """A grammar masked the sampling of a branch's tokens from `start` up to `end`."""

    grammar: str
    start: int
    end: int


@dataclass(frozen=True)
class Branch:
    """A branch is one sequence: a prompt that others may share, and the tokens that follow it."""

    prompt: tuple[Token, ...]
    #: These end at the last target, which is predicted but never read.
    tokens: tuple[Token, ...]
    #: These index the `tokens` that have a loss. The rest, such as tool output, are only context.
    targets: tuple[int, ...]
    constraints: tuple[Constraint, ...] = ()
    #: If there are any, these ids are predicted at the targets in place of the tokens there.
    labels: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Sample:
    """A sample is one row of the loss. It has several branches if its history was rewritten.

    Each column has a value for each target, across the branches in order.
    """

    branches: tuple[Branch, ...]
    #: These multiply each token's loss, and default to 1. A weight of 0 masks the token.
    weights: Column | None = None
    advantages: Column | None = None
    sampler_log_probs: Column | None = None
    #: These are further columns that a loss names, such as `old_log_probs` and `ref_log_probs`.
    extra: Mapping[str, Column] = field(default_factory=dict)
    #: For score centering: the sampler's likeliest tokens at each target, and its logprobs of them.
    top_token_ids: Sequence[Sequence[int]] | None = None
    top_log_probs: Sequence[Column] | None = None
    #: For a mixture of experts: what the sampler's routers chose for each target, or 0.
    routing_hashes: Sequence[int] | None = None
    #: If it has one, the means over its tokens are reported again with this before their names.
    label: str = ""

    def __post_init__(self) -> None:
        for name, column in self.columns.items():
            if len(column) != len(self):
                raise ValueError(f"{name} has {len(column)} values for {len(self)} target tokens")

    def __len__(self) -> int:
        return sum(len(branch.targets) for branch in self.branches)

    def with_columns(self, **columns: Column) -> "Sample":
        return replace(self, extra={**self.extra, **columns})

    @property
    def columns(self) -> dict[str, Column]:
        """Returns the columns that this sample has, by name."""
        weights = (1.0,) * len(self) if self.weights is None else self.weights
        named = {"advantages": self.advantages, "sampler_log_probs": self.sampler_log_probs}
        present = {name: column for name, column in named.items() if column is not None}
        return {"weights": weights, **present, **self.extra}
