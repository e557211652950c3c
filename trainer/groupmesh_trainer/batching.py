"""Splits a step's episodes into mini-batches, ranks' shares and micro-batches. No tensors."""

import random
from collections.abc import Sequence

from groupmesh.config import Config
from groupmesh.seeds import derive_seed
from groupmesh_trainer.episodes import Episode


def mini_batches(episodes: Sequence[Episode], step: int, config: Config) -> list[list[Episode]]:
    """One for each optimizer step, over all epochs. Groups stay whole."""
    count = config.rollout.prompts_per_step
    size = config.trainer.mini_batch_prompts or count
    by_slot: dict[int, list[Episode]] = {}
    for episode in episodes:
        by_slot.setdefault(episode.slot, []).append(episode)
    batches = []
    for epoch in range(config.algorithm.ppo_epochs):
        slots = list(range((step - 1) * count, step * count))
        if config.trainer.shuffle:
            random.Random(derive_seed("shuffle", config.seed, step, epoch)).shuffle(slots)
        for start in range(0, count, size):
            batches.append([e for s in slots[start : start + size] for e in by_slot.get(s, ())])
    return [batch for batch in batches if batch]


def _cost(episode: Episode, computed: set[tuple[int, ...]]) -> int:
    """The tokens that it adds to a pass that has these prompts already."""
    prompts = {branch.prompt for branch in episode.branches} - computed
    return sum(map(len, prompts)) + sum(len(branch.tokens) for branch in episode.branches)


def rank_share(episodes: Sequence[Episode], rank: int, ranks: int) -> list[Episode]:
    """Stretches of equal cost, in order so that siblings stay together. One may be empty."""
    computed: set[tuple[int, ...]] = set()
    costs = []
    for episode in episodes:
        costs.append(_cost(episode, computed))
        computed.update(branch.prompt for branch in episode.branches)
    share, before, total = [], 0, sum(costs)
    for episode, cost in zip(episodes, costs, strict=True):
        if (2 * before + cost) * ranks // (2 * total) == rank:
            share.append(episode)
        before += cost
    return share


def by_count(episodes: Sequence[Episode], size: int) -> list[list[Episode]]:
    return [list(episodes[start : start + size]) for start in range(0, len(episodes), size)]


def by_tokens(episodes: Sequence[Episode], budget: int, share_prompts: bool) -> list[list[Episode]]:
    """An episode that is over the budget goes alone."""
    batches: list[list[Episode]] = []
    computed: set[tuple[int, ...]] = set()
    used = 0
    for episode in episodes:
        if not batches or used + _cost(episode, computed) > budget:
            batches.append([])
            computed, used = set(), 0
        batches[-1].append(episode)
        used += _cost(episode, computed)
        if share_prompts:
            computed.update(branch.prompt for branch in episode.branches)
    return batches
