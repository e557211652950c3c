"""The runner for any other causal model, through transformers' own forward pass and cache."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from groupmesh.models.weights import Weights, install
from groupmesh_services.engine.builtin.job import Job


@dataclass
class _Cohort:
    """Rows that began together from one prompt. They stay the same length, so need no padding."""

    rows: list[int]
    tokens: Tensor
    # None for a model that returns no cache, which then reads all of its tokens every time.
    cache: Any = None

    def select(self, members: list[int]) -> None:
        index = torch.tensor(members, device=self.tokens.device)
        self.tokens = self.tokens[index]
        if self.cache is not None:
            self.cache.reorder_cache(index)


class GenericRunner:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._cohorts: list[_Cohort] = []
        self.prefilled_tokens = 0

    def load(self, weights: Weights) -> None:
        install(self._model, weights)

    def clear(self) -> None:
        self._cohorts = []

    def cache_bytes(self) -> int:
        return 0

    def to_prefill(self, job: Job) -> int:
        return len(job.prompt)

    def add(self, jobs: Sequence[Job]) -> Tensor:
        prompts = [job.prompt for job in jobs]
        first = sum(len(cohort.rows) for cohort in self._cohorts)
        siblings, logits = defaultdict(list), {}
        for row, prompt in enumerate(prompts, first):
            siblings[prompt].append(row)
        for prompt, rows in siblings.items():
            cohort = _Cohort(rows, torch.tensor([prompt], device=self._model.device))
            logits[prompt] = self._forward(cohort)[0]
            cohort.select([0] * len(rows))
            self._cohorts.append(cohort)
            self.prefilled_tokens += len(prompt)
        return torch.stack([logits[prompt] for prompt in prompts])

    def step(self, tokens: Sequence[int]) -> Tensor:
        logits: dict[int, Tensor] = {}
        for cohort in self._cohorts:
            latest = cohort.tokens.new_tensor([[tokens[row]] for row in cohort.rows])
            cohort.tokens = torch.cat([cohort.tokens, latest], 1)
            logits.update(zip(cohort.rows, self._forward(cohort), strict=True))
        return torch.stack([logits[row] for row in range(len(tokens))])

    def keep(self, rows: Sequence[int]) -> None:
        renumbered = {old: new for new, old in enumerate(rows)}
        for cohort in self._cohorts:
            members = [member for member, row in enumerate(cohort.rows) if row in renumbered]
            if 0 < len(members) < len(cohort.rows):
                cohort.select(members)
            cohort.rows = [renumbered[cohort.rows[member]] for member in members]
        self._cohorts = [cohort for cohort in self._cohorts if cohort.rows]

    def _forward(self, cohort: _Cohort) -> Tensor:
        if cohort.cache is None:
            output = self._model(input_ids=cohort.tokens, use_cache=True)
        else:
            latest = cohort.tokens[:, -1:]
            output = self._model(input_ids=latest, use_cache=True, cache=cohort.cache)
        cache = getattr(output, "cache", None)
        cohort.cache = cache if hasattr(cache, "reorder_cache") else None
        logits: Tensor = output.logits[:, -1].clone()
        return logits
