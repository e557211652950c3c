"""Gives samples their advantages. The estimator, the teacher and KL in the reward act here."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from groupmesh.config import Config
from groupmesh.config.algorithm import Algorithm, Critic
from groupmesh_trainer.algorithms import kl_penalty
from groupmesh_trainer.algorithms.estimators import response_advantages
from groupmesh_trainer.algorithms.values import gae, whitened
from groupmesh_trainer.data.sample import Column, Sample

Metrics = dict[str, float]


def with_advantages(
    groups: Sequence[list[Sample]], config: Config
) -> tuple[list[list[Sample]], Metrics]:
    """Returns the samples with advantages, and with `returns` if they have a critic's `values`.
    KL in the reward needs their `old_log_probs` and `ref_log_probs`."""
    samples, algorithm = [sample for group in groups for sample in group], config.algorithm
    if not samples:
        return [[] for _ in groups], {}
    lengths, metrics = list(map(len, samples)), Metrics()

    def column(name: str) -> Tensor:
        return _flat([sample.columns[name] for sample in samples])

    advantages = torch.full((sum(lengths),), float(algorithm.is_supervised), dtype=torch.float64)
    returns = None
    if config.uses_reward:
        rewards = column("rewards")
        if algorithm.kl_reward_coef:
            kl = kl_penalty(
                algorithm.kl_reward or "k1", column("old_log_probs"), column("ref_log_probs")
            )
            rewards = rewards - algorithm.kl_reward_coef * kl
            metrics["reward_kl"] = fmean(float(part.mean()) for part in kl.split(lengths))
        if algorithm.critic:
            values = column("values")
            advantages = _by_gae(rewards.split(lengths), values.split(lengths), algorithm.critic)
            returns, advantages = advantages + values, whitened(advantages)
            metrics |= _critic_metrics(values, returns)
        else:
            advantages = _by_group(rewards.split(lengths), groups, algorithm)
    if config.teacher:
        kl = column("sampler_log_probs") - column("teacher_log_probs")
        advantages = advantages - config.teacher.coef * kl
        metrics["teacher_kl"] = float(kl.mean())

    ready = [
        replace(sample, advantages=_column(own))
        for sample, own in zip(samples, advantages.split(lengths), strict=True)
    ]
    if returns is not None:
        parts = zip(ready, returns.split(lengths), strict=True)
        ready = [sample.with_columns(returns=_column(own)) for sample, own in parts]
    left = iter(ready)
    return [[next(left) for _ in group] for group in groups], metrics


def _flat(columns: Sequence[Sequence[float]]) -> Tensor:
    return torch.from_numpy(np.concatenate(columns, dtype=np.float64))


def _column(values: Tensor) -> Column:
    return array("d", values.double().numpy().tobytes())


def _by_group(
    rewards: Sequence[Tensor], groups: Sequence[list[Sample]], algorithm: Algorithm
) -> Tensor:
    lengths = torch.tensor(list(map(len, rewards)))
    advantages = response_advantages(
        algorithm.advantage,
        torch.stack([own.sum() for own in rewards]),
        lengths,
        [index for index, group in enumerate(groups) for _ in group],
        **algorithm.options_for("advantage"),
    )
    return advantages.repeat_interleave(lengths)


def _by_gae(rewards: Sequence[Tensor], values: Sequence[Tensor], critic: Critic) -> Tensor:
    episodes = zip(rewards, values, strict=True)
    return _flat([gae(r.tolist(), v.tolist(), critic.gamma, critic.lam) for r, v in episodes])


def _critic_metrics(values: Tensor, returns: Tensor) -> Metrics:
    spread, unexplained = (float(x.var(correction=0)) for x in (returns, returns - values))
    return {
        "value_mean": float(values.mean()),
        "return_mean": float(returns.mean()),
        "explained_variance": 1 - unexplained / spread if spread > 1e-12 else float("nan"),
    }
