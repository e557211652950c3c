"""Computes logprobs under a frozen LM head along with their gradient, so no logits are kept."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from groupmesh.models.matmul import matmul
from groupmesh.models.native import pointwise
from groupmesh_trainer.model.distribution import Distribution

# As many as a CPU's cache holds in float32, over the several passes that they need.
_CACHED_LOGITS = 2**19


class LogProbs(torch.autograd.Function):
    """Returns the targets' logprobs, and the entropies, which have no gradient."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        targets: Tensor,
        mask_ids: Tensor,
        head: Tensor,
        distribution: Distribution,
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(states.device.type, enabled=False):
            logits = matmul(states, head)
            if distribution.is_whole and pointwise.suits(logits):
                log_probs, entropy = pointwise.log_probs(logits, targets, distribution.temperature)
            else:
                rows = max(_CACHED_LOGITS // len(head), 2) if logits.is_cpu else len(logits)
                chunks = (column.split(rows) for column in (logits, targets, mask_ids))
                parts = list(map(partial(_measure, distribution), *chunks))
                log_probs, entropy = (torch.cat(column) for column in zip(*parts, strict=True))
            if context.needs_input_grad[0]:
                context.save_for_backward(matmul(logits, head.T))
        context.temperature = distribution.temperature
        context.mark_non_differentiable(entropy)
        return log_probs, entropy

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None, None]:
        (jacobian,) = context.saved_tensors
        return jacobian * (gradients[0][:, None] / -context.temperature), None, None, None, None


def _measure(
    distribution: Distribution, logits: Tensor, targets: Tensor, mask_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Leaves in `logits` the gradient of the negated logprobs, by the scaled logits."""
    scaled, columns = distribution.scaled(logits, targets, mask_ids), targets[:, None]
    probs = scaled.softmax(-1)
    total = scaled.amax(-1) - probs.amax(-1).log()
    log_probs = scaled.gather(1, columns)[:, 0] - total
    entropy = total - scaled.mul_(probs).sum(-1)
    # Before the rounding, in which a near certain token's gradient would be lost.
    logits.copy_(probs.scatter_(1, columns, log_probs.expm1()[:, None]))
    return log_probs, entropy
