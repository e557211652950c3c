"""Measures how a mixture of experts spreads its tokens, and whether the sampler did the same."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from groupmesh.models.experts import expert_modules, recording_choices, routing_hashes
from groupmesh_trainer.data.sample import Sample
from groupmesh_trainer.model.packing import Pack


class RoutingMeter:
    def __init__(self, model: Any) -> None:
        self._experts = list(expert_modules(model).values())
        # Of the last pass: the tokens of each [layer, expert], and each target's hash.
        self._load: Tensor | None = None
        self._hashes: Tensor | None = None
        self._total: Tensor | None = None
        self._differing = self._compared = 0

    @contextmanager
    def watching(self, pack: Pack) -> Iterator[None]:
        with recording_choices(self._experts) as choices:
            yield
        if choices:
            self._hashes = routing_hashes(choices, pack.position_ids[0])[pack.predictors]
            chosen = torch.stack(choices).flatten(1)
            none = chosen.new_zeros(len(chosen), len(self._experts[0].down_proj))
            self._load = none.scatter_add_(1, chosen, torch.ones_like(chosen))

    def count(self, samples: Sequence[Sample]) -> None:
        """Counts the last pass, which was of these samples."""
        if self._load is None or self._hashes is None or not samples:
            return
        self._total = self._load if self._total is None else self._total + self._load
        sampled = [n for sample in samples for n in sample.routing_hashes or [0] * len(sample)]
        pairs = [pair for pair in zip(sampled, self._hashes.tolist(), strict=True) if pair[0]]
        self._differing += sum(theirs != ours for theirs, ours in pairs)
        self._compared += len(pairs)

    def take(self) -> list[tuple[str, float, float]]:
        """Returns each metric's name, total and weight for what was counted, and starts anew."""
        found: list[tuple[str, float, float]] = []
        if self._total is not None:
            load = self._total.float()
            found.append(("expert_max_load", float((load.amax(1) / load.mean(1)).mean()), 1))
            found.append(("experts_unused", float((load == 0).float().mean()), 1))
        if self._compared:
            found.append(("routing_mismatch", self._differing, self._compared))
        self._total, self._differing, self._compared = None, 0, 0
        return found
