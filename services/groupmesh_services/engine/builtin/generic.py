"""The runner for any other causal model, through transformers' own forward pass and cache."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from groupmesh.models.cuda import to_device
from groupmesh.models.weights import Adapter, Weights
from groupmesh.vision.encoder import embed, positions
from groupmesh_services.engine.builtin.adapters import adapted
from groupmesh_services.engine.builtin.job import Job
from groupmesh_services.engine.builtin.sampler import log_probs_of
from groupmesh_services.engine.policies import Key

# What models call their cache, in their outputs and their arguments, across transformers' versions.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass
class _Cohort:
    """Rows that began together from one prompt. They stay the same length, so need no padding."""

    rows: list[int]
    adapter: Adapter | None
    # Token ids, or with images their embeddings.
    tokens: Tensor
    # [axes, tokens], for a model that has several axes.
    positions: Tensor | None
    # None for a model that returns no cache, which then reads all of its tokens every time.
    cache: Any = None

    def select(self, members: list[int]) -> None:
        index = to_device(members, self.tokens.device)
        self.tokens = self.tokens[index]
        if self.cache is not None:
            self.cache.reorder_cache(index)


class GenericRunner:
    path = "transformers' forward pass"

    def __init__(self, model: Any, device: torch.device, axes: int = 1) -> None:
        self._model, self._device, self._axes = model, device, axes
        self.parameters_in_model = [name for name, _ in model.named_parameters()]
        self._adapters: dict[Key, Adapter] = {}
        self._cohorts: list[_Cohort] = []
        self._cache_name = ""
        self.prefilled_tokens = 0

    def load(self, weights: Weights) -> None:
        """Does nothing, because the model already holds the weights."""

    def unload(self) -> None:
        self._adapters.clear()

    def attach(self, key: Key, adapter: Adapter) -> None:
        self._adapters[key] = adapter.to(self._device, self._model.dtype)

    def detach(self, key: Key) -> None:
        del self._adapters[key]

    def clear(self) -> None:
        self._cohorts = []

    def cache_bytes(self) -> int:
        return 0

    def to_prefill(self, job: Job) -> int:
        return len(job.prompt)

    def add(self, jobs: Sequence[Job]) -> Tensor:
        prompts = [(job.weights, job.prompt) for job in jobs]
        first = sum(len(cohort.rows) for cohort in self._cohorts)
        siblings, logits = defaultdict(list), {}
        for row, prompt in enumerate(prompts, first):
            siblings[prompt].append(row)
        for prompt, rows in siblings.items():
            cohort = self._cohort(rows, jobs[rows[0] - first])
            logits[prompt] = self._forward(cohort)[0]
            cohort.select([0] * len(rows))
            self._cohorts.append(cohort)
            self.prefilled_tokens += cohort.tokens.shape[1]
        return torch.stack([logits[prompt] for prompt in prompts])

    def score(self, jobs: Sequence[Job]) -> Tensor:
        parts = []
        for job in jobs:
            read = torch.tensor([job.prompt[:-1]], device=self._device)
            with adapted(self._model, self._adapters.get(job.weights)):
                logits = self._model(input_ids=read, use_cache=False).logits[0]
            parts.append(log_probs_of(logits[-job.to_score :], job.prompt[-job.to_score :]))
        return torch.cat(parts)

    def step(self, tokens: Sequence[int]) -> Tensor:
        logits: dict[int, Tensor] = {}
        for cohort in self._cohorts:
            latest = to_device([[tokens[row]] for row in cohort.rows], self._device)
            if cohort.tokens.is_floating_point():
                latest = self._model.get_input_embeddings()(latest)
            if (known := cohort.positions) is not None:
                cohort.positions = torch.cat([known, (known.max() + 1).expand(self._axes, 1)], 1)
            cohort.tokens = torch.cat([cohort.tokens, latest], 1)
            logits.update(zip(cohort.rows, self._forward(cohort), strict=True))
        return torch.stack([logits[row] for row in range(len(tokens))])

    def routing(self) -> None:
        return None

    def keep(self, rows: Sequence[int]) -> None:
        renumbered = {old: new for new, old in enumerate(rows)}
        for cohort in self._cohorts:
            members = [member for member, row in enumerate(cohort.rows) if row in renumbered]
            if 0 < len(members) < len(cohort.rows):
                cohort.select(members)
            cohort.rows = [renumbered[cohort.rows[member]] for member in members]
        self._cohorts = [cohort for cohort in self._cohorts if cohort.rows]

    def _cohort(self, rows: list[int], job: Job) -> _Cohort:
        device, axes, adapter = self._device, self._axes, self._adapters.get(job.weights)
        places = positions(job.prompt, job.encoded, axes).to(device) if axes > 1 else None
        if not job.encoded:
            return _Cohort(rows, adapter, torch.tensor([job.prompt], device=device), places)
        embedded = embed(self._model.get_input_embeddings(), job.prompt, job.encoded, device)
        return _Cohort(rows, adapter, embedded[None], places)

    def _forward(self, cohort: _Cohort) -> Tensor:
        new = slice(None) if cohort.cache is None else slice(-1, None)
        name = "inputs_embeds" if cohort.tokens.is_floating_point() else "input_ids"
        given = {name: cohort.tokens[:, new]}
        if cohort.cache is not None:
            given[self._cache_name] = cohort.cache
        if cohort.positions is not None:
            given["position_ids"] = cohort.positions[:, None, new].expand(
                -1, len(cohort.tokens), -1
            )
        with adapted(self._model, cohort.adapter):
            output = self._model(**given, use_cache=True)
        self._cache_name = next((name for name in _CACHE_NAMES if name in output), "")
        cache = output.get(self._cache_name)
        cohort.cache = cache if hasattr(cache, "reorder_cache") else None
        logits: Tensor = output.logits[:, -1].clone()
        return logits
