"""One step's update is a short loop over the trainer's verbs."""

import math
from collections.abc import Sequence
from statistics import fmean

from groupmesh.config import Config
from groupmesh.config.algorithm import Algorithm, Critic, RolloutWeights
from groupmesh.config.schema import TrainerSettings
from groupmesh_trainer.algorithms import Totals
from groupmesh_trainer.algorithms.losses import LOSSES
from groupmesh_trainer.data.advantages import with_advantages
from groupmesh_trainer.data.batching import mini_batches
from groupmesh_trainer.data.sample import Column, Sample
from groupmesh_trainer.loop.verbs import Verbs
from groupmesh_trainer.objective import Metrics


def learning_rate(settings: TrainerSettings, step: int) -> float:
    """Returns the scheduled rate of a step, from 1, so a checkpoint needs no scheduler state."""
    peak, warmup = settings.learning_rate or 0.0, settings.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (settings.steps - warmup)
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * shapes[settings.schedule]


def estimate(
    trainer: Verbs, groups: Sequence[list[Sample]]
) -> tuple[list[list[Sample]], dict[str, float]]:
    """Returns the samples with their advantages, and the metrics of those."""
    algorithm, samples = trainer.config.algorithm, [s for group in groups for s in group]
    columns = {}
    if algorithm.kl_reward_coef:
        columns["old_log_probs"] = trainer.forward(samples)
        columns["ref_log_probs"] = trainer.forward(samples, reference=True)
    if algorithm.critic:
        columns["values"] = trainer.forward(samples, critic=True)
    ready = _with_columns(samples, columns)
    return with_advantages([[ready[s] for s in group] for group in groups], trainer.config)


def update(trainer: Verbs, groups: Sequence[list[Sample]], step: int) -> dict[str, float]:
    """Takes an optimizer step for each mini-batch of each epoch, and returns the metrics."""
    algorithm, rate = with_defaults(trainer.config), learning_rate(trainer.config.trainer, step)
    batches, of_critic = mini_batches(groups, step, trainer.config), {}
    if critic := algorithm.critic:
        of_critic = _update_critic(trainer, batches, algorithm, critic)
        batches = batches if step > critic.warmup_steps else []
    needed = {sample for batch in batches for sample in _worth_computing(batch, algorithm)}
    samples = [sample for group in groups for sample in group if sample in needed]
    columns, has_both = {}, bool(algorithm.kl_reward_coef)
    if algorithm.old_log_probs == "trainer" and len(batches) > 1 and not has_both:
        columns["old_log_probs"] = trainer.forward(samples)
    if algorithm.kl_coef and not has_both:
        columns["ref_log_probs"] = trainer.forward(samples, reference=True)
    ready = _with_columns(samples, columns)

    metrics, norms = [], []
    for batch in batches:
        computed = [ready[sample] for sample in _worth_computing(batch, algorithm)]
        metrics.append(trainer.forward_backward(computed, algorithm, _totals(batch)))
        norms.append(trainer.optim_step(rate))

    finite = [norm for norm in norms if math.isfinite(norm)]
    # Without the old logprobs, only the first mini-batch saw the weights that the step began with.
    unmoved = Metrics(*(metrics if "old_log_probs" in columns or has_both else metrics[:1]))
    first = Metrics(*metrics[:1]).means()
    return {
        "loss": 0.0,
        "grad_norm": fmean(finite or norms or [0.0]),
        "kl_loss": 0.0,
        **Metrics(*metrics).means(),
        "logprob_gap": math.nan,
        **{name: gap for name, gap in unmoved.means().items() if name.endswith("logprob_gap")},
        **{name: gap for name, gap in first.items() if name == "routing_mismatch"},
        "kl_coef": algorithm.kl_coef,
        "learning_rate": rate,
        "skipped_updates": len(norms) - len(finite),
        "trained_tokens": sum(map(len, samples)),
        **of_critic,
    }


def _update_critic(
    trainer: Verbs, batches: list[list[Sample]], algorithm: Algorithm, critic: Critic
) -> dict[str, float]:
    usual = 1e-4 if trainer.config.trainer.lora else 1e-5
    rate = usual if critic.learning_rate is None else critic.learning_rate
    metrics, norms = [], []
    for batch in batches:
        metrics.append(trainer.forward_backward(batch, algorithm, _totals(batch), critic=True))
        norms.append(trainer.optim_step(rate, critic=True))
    return Metrics(*metrics).means() | {"critic_grad_norm": fmean(norms or [0.0])}


def _totals(batch: list[Sample]) -> Totals:
    return Totals(tokens=sum(map(len, batch)), sequences=len(batch))


def _with_columns(samples: list[Sample], columns: dict[str, list[Column]]) -> dict[Sample, Sample]:
    return {
        sample: sample.with_columns(**{name: values[n] for name, values in columns.items()})
        for n, sample in enumerate(samples)
    }


def with_defaults(config: Config) -> Algorithm:
    """Fills in what depends on the rollout. Off-policy samples without an importance sampling
    correction take their ratio against the sampler's logprobs. A quantized base is never the
    sampler's, so it gets a correction."""
    algorithm = config.algorithm
    is_chosen = algorithm.rollout_weights or algorithm.score_centering or algorithm.old_log_probs
    if config.trainer.quantization and not (is_chosen or algorithm.is_supervised):
        algorithm = algorithm.model_copy(update={"rollout_weights": RolloutWeights()})
    uncorrected = config.rollout.max_staleness > 0 and not algorithm.rollout_weights
    has_ratio = not algorithm.is_supervised and not algorithm.score_centering
    usual = "sampler" if uncorrected else "trainer"
    old_from = (algorithm.old_log_probs or usual) if has_ratio else None
    scale = algorithm.scale or config.rollout.response_length
    return algorithm.model_copy(update={"old_log_probs": old_from, "scale": scale})


def _worth_computing(batch: list[Sample], algorithm: Algorithm) -> list[Sample]:
    """Leaves out samples whose gradient is zero. One always stays, to measure `logprob_gap`."""
    if algorithm.kl_coef or algorithm.entropy_coef or not LOSSES[algorithm.loss].needs_advantage:
        return batch
    return [sample for sample in batch if any(sample.advantages or ())] or batch[:1]
