"""Applies a grammar's mask, temperature, top-k and top-p to logits, as the sampler did."""

from dataclasses import dataclass

import torch
from torch import Tensor

from groupmesh.models.nucleus import outside_nucleus, outside_top_k
from groupmesh.models.token_masks import logit_bias


@dataclass(frozen=True)
class Distribution:
    temperature: float
    top_p: float
    entropy_gradient: bool = False
    #: Measures the likeliest token in place of the target.
    greedy: bool = False
    top_k: int = 0
    #: The head is a critic's, whose one output stands in for the logprob.
    is_value: bool = False
    #: The batch's distinct token masks, if any target has one. `mask_ids` index these.
    masks: Tensor | None = None

    @property
    def is_whole(self) -> bool:
        """Tells if every token can be sampled."""
        return self.masks is None and self.top_p == 1 and not self.top_k

    def scaled(self, logits: Tensor, targets: Tensor, mask_ids: Tensor) -> Tensor:
        scaled = logits.float() if self.temperature == 1 else logits.float() / self.temperature
        if self.masks is not None:
            scaled = scaled + logit_bias(self.masks[mask_ids], scaled.shape[1])
        if self.top_p == 1 and not self.top_k:
            return scaled
        outside = outside_top_k(scaled, self.top_k) if self.top_k else None
        if self.top_p < 1:
            left = scaled if outside is None else scaled.masked_fill(outside, -torch.inf)
            outside = outside_nucleus(left, self.top_p) | left.isinf()
        assert outside is not None
        # The sampled token was within the sampler's reach, whatever rounding or age says now.
        return scaled.masked_fill(outside.scatter(1, targets[:, None], False), -1e30)

    def measure(self, logits: Tensor, targets: Tensor, mask_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the targets' logprobs, and the entropies. `targets` may be [tokens, 1 + k], with
        further tokens to measure after each one that was sampled."""
        if self.is_value:
            return logits[:, 0].float(), logits.new_zeros(len(logits))
        ids = targets.view(len(targets), -1)
        log_probs = self.scaled(logits, ids[:, 0], mask_ids).log_softmax(-1)
        with torch.set_grad_enabled(self.entropy_gradient and torch.is_grad_enabled()):
            entropy = -(log_probs.exp() * log_probs).sum(-1)
        if self.greedy:
            return log_probs.amax(-1), entropy
        return log_probs.gather(1, ids).view(targets.shape), entropy
