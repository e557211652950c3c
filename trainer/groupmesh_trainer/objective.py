"""Computes the loss of a micro-batch: the policy's with its further terms, or the critic's."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from groupmesh.config.algorithm import Algorithm
from groupmesh_trainer.algorithms import Totals, aggregate, kl_penalty
from groupmesh_trainer.algorithms.corrections import expected_score, importance_weights
from groupmesh_trainer.algorithms.losses import aggregation_for, token_losses
from groupmesh_trainer.algorithms.values import value_losses
from groupmesh_trainer.data.sample import Sample


class Metrics:
    """Keeps weighted means that add up across micro-batches, ranks and calls."""

    def __init__(self, *parts: "Metrics") -> None:
        self.totals: dict[str, float] = defaultdict(float)
        self.weights: dict[str, float] = defaultdict(float)
        for part in parts:
            for name, total in part.totals.items():
                self.add(name, total, part.weights[name])

    def add(self, name: str, total: float, weight: float) -> None:
        self.totals[name] += total
        self.weights[name] += weight

    def of_one_call(self, critic: bool) -> "Metrics":
        """Ends a call of `forward_backward`: a loss's parts add up, and each call counts once."""
        for name in ("value_loss",) if critic else ("loss", "kl_loss"):
            self.add(name, 0, weight=1)
        return self

    def means(self) -> dict[str, float]:
        return {name: total / (self.weights[name] or 1) for name, total in self.totals.items()}


def check_columns(samples: Sequence[Sample], algorithm: Algorithm, critic: bool = False) -> None:
    """Requires of every sample the columns that the loss needs, and those that any other has."""
    present = [set(sample.columns) for sample in samples]
    needed = ({"values", "returns"} if critic else {"advantages"}).union(*present)
    if algorithm.rollout_weights or algorithm.old_log_probs == "sampler":
        needed.add("sampler_log_probs")
    if algorithm.kl_coef and not critic:
        needed.add("ref_log_probs")
    for index, names in enumerate(present):
        if missing := needed - names:
            raise ValueError(f"sample {index} has no {' or '.join(sorted(missing))}")


def _rows(flat: Tensor, samples: Sequence[Sample]) -> Tensor:
    return pad_sequence(list(flat.split(list(map(len, samples)))), batch_first=True)


def _columns(samples: Sequence[Sample], like: Tensor) -> dict[str, Tensor]:
    columns = [sample.columns for sample in samples]
    flat = {name: like.new_tensor([x for own in columns for x in own[name]]) for name in columns[0]}
    return {name: _rows(values, samples) for name, values in flat.items()}


def value_loss(
    samples: Sequence[Sample],
    outputs: tuple[Tensor, Tensor],
    algorithm: Algorithm,
    totals: Totals,
    metrics: Metrics,
) -> Tensor:
    """Returns these samples' part of the critic's loss, given their flat values."""
    assert algorithm.critic
    values = _rows(outputs[0], samples)
    given, clip = _columns(samples, values), algorithm.critic.clip_value
    mask, mode = given["weights"] != 0, aggregation_for(algorithm.loss, algorithm.aggregation)
    losses, clipped = value_losses(values, given["values"], given["returns"], clip)
    loss = aggregate(losses * given["weights"], mask, mode, scale=algorithm.scale, totals=totals)
    metrics.add("value_clipfrac", float(clipped[mask].sum()), int(mask.sum()))
    metrics.add("value_loss", float(loss.detach()), weight=0)
    return loss


def micro_batch_loss(
    samples: Sequence[Sample],
    outputs: tuple[Tensor, Tensor],
    algorithm: Algorithm,
    totals: Totals,
    metrics: Metrics,
) -> Tensor:
    """Returns these samples' part of the loss, given their flat logprobs and entropies."""
    log_probs, entropy = (_rows(flat, samples) for flat in outputs)
    if algorithm.score_centering:
        log_probs, of_top_tokens = log_probs[..., 0], log_probs[..., 1:]
    given = _columns(samples, log_probs)
    mask = given["weights"] != 0
    tokens, mode = int(mask.sum()), aggregation_for(algorithm.loss, algorithm.aggregation)

    def report(name: str, values: Tensor) -> None:
        metrics.add(name, float(values.detach()[mask].sum()), tokens)
        if any(sample.label for sample in samples):
            sums, counts = values.detach().where(mask, 0).sum(1).tolist(), mask.sum(1).tolist()
            for sample, total, count in zip(samples, sums, counts, strict=True):
                if sample.label:
                    metrics.add(sample.label + name, total, count)

    def reduce(values: Tensor) -> Tensor:
        weighted = values * given["weights"]
        return aggregate(weighted, mask, mode, scale=algorithm.scale, totals=totals)

    # Without the column, the weights that compute the loss are still the old ones.
    old, correction = given.get("old_log_probs", log_probs.detach()), None
    if "sampler_log_probs" in given:
        report("logprob_gap", (old - given["sampler_log_probs"]).abs())
    report("entropy", entropy)
    if settings := algorithm.rollout_weights:
        # Score centering takes its expectation with the weights of the policy as it is now.
        ours = log_probs.detach() if algorithm.score_centering else old
        correction, discarded = importance_weights(ours, given["sampler_log_probs"], mask, settings)
        report("rollout_weight_mean", correction)
        report("rollout_weight_discarded", discarded)
    if algorithm.old_log_probs == "sampler":
        old = given["sampler_log_probs"]

    options = algorithm.options_for("loss")
    per_token, means = token_losses(
        algorithm.loss, old, log_probs, given["advantages"], mask, correction, options
    )
    for name, mean in means.items():
        metrics.add(name, mean * tokens, tokens)
    if algorithm.score_centering:
        listed = log_probs.new_tensor([row for s in samples for row in s.top_log_probs or ()])
        expected = expected_score(of_top_tokens, _rows(listed, samples), algorithm.rollout_weights)
        per_token = per_token + given["advantages"] * expected
        report("top_logprobs_mass", _rows(listed.exp().sum(-1), samples))
    loss = reduce(per_token)
    report("token_loss", per_token)
    if algorithm.entropy_coef:
        loss = loss - algorithm.entropy_coef * reduce(entropy)
    if algorithm.kl_coef:
        reference = given["ref_log_probs"].where(mask, 0)
        kl = reduce(kl_penalty(algorithm.kl or "k3", log_probs, reference))
        loss = loss + algorithm.kl_coef * kl
        metrics.add("kl_loss", float(kl.detach()), weight=0)
    metrics.add("loss", float(loss.detach()), weight=0)
    return loss
