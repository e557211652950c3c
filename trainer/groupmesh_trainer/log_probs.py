"""A model's logprobs for the sampled tokens, under the distribution that the sampler used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from groupmesh.models.nucleus import outside_nucleus
from groupmesh_trainer.episodes import Branch
from groupmesh_trainer.packing import Pack

_CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
# Beyond this many logits, the backward pass computes them again in place of keeping them.
_KEPT_LOGITS = 2**26


@dataclass(frozen=True)
class Distribution:
    temperature: float
    top_p: float
    entropy_gradient: bool = False
    #: Measures the likeliest token in place of the target.
    greedy: bool = False

    def measure(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' logprobs, and the entropies."""
        scaled = logits.float() if self.temperature == 1 else logits.float() / self.temperature
        if self.top_p < 1:
            # The sampled token was in the sampler's nucleus, whatever rounding or age says now.
            outside = outside_nucleus(scaled, self.top_p).scatter(1, targets[:, None], False)
            scaled = scaled.masked_fill(outside, -1e30)
        log_probs = scaled.log_softmax(-1)
        with torch.set_grad_enabled(self.entropy_gradient and torch.is_grad_enabled()):
            entropy = -(log_probs.exp() * log_probs).sum(-1)
        if self.greedy:
            return log_probs.amax(-1), entropy
        return log_probs.gather(1, targets[:, None])[:, 0], entropy


class Scorer(torch.nn.Module):
    """A module, since FSDP gathers the parameters outside the layers as its root is called."""

    def __init__(self, model: Any, device: torch.device, packed: bool) -> None:
        super().__init__()
        self.model, self._device, self._packed = model, device, packed

    def forward(
        self, branches: Sequence[Branch], distribution: Distribution
    ) -> tuple[Tensor, Tensor]:
        """Logprobs and entropies, flat and in the order of the branches."""
        return _sampled_log_probs(self.model, self._device, branches, distribution, self._packed)


def _sampled_log_probs(
    model: Any,
    device: torch.device,
    branches: Sequence[Branch],
    distribution: Distribution,
    packed: bool,
) -> tuple[Tensor, Tensor]:
    targets = torch.tensor([b.tokens[i] for b in branches for i in b.sampled], device=device)
    head: Callable[[Tensor], Tensor]
    if packed:
        pack = Pack(branches, device)
        output = model.model(
            input_ids=pack.tokens, position_ids=pack.positions, use_cache=False, pack=pack
        )
        states, head = output.last_hidden_state[0].index_select(0, pack.predictors), model.lm_head
    else:
        states, head = _padded_logits(model, device, branches), torch.nn.Identity()

    def measure(chunk: Tensor, chunk_targets: Tensor) -> tuple[Tensor, Tensor]:
        return distribution.measure(head(chunk), chunk_targets)

    vocabulary = model.get_input_embeddings().num_embeddings
    rows = max(_CHUNK_LOGITS[device.type] // vocabulary, 128)
    recompute = len(targets) * vocabulary > _KEPT_LOGITS and torch.is_grad_enabled()
    parts = [
        checkpoint(measure, *chunk, use_reentrant=False) if recompute else measure(*chunk)
        for chunk in zip(states.split(rows), targets.split(rows), strict=True)
    ]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


def _padded_logits(model: Any, device: torch.device, branches: Sequence[Branch]) -> Tensor:
    """For any causal model. Padding is on the right, where no real token can see it."""
    rows = [torch.tensor(b.prompt + b.tokens[:-1], device=device) for b in branches]
    logits: Tensor = model(
        input_ids=pad_sequence(rows, batch_first=True),
        attention_mask=pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        use_cache=False,
    ).logits
    row_of = [row for row, branch in enumerate(branches) for _ in branch.sampled]
    place = [len(branch.prompt) - 1 + i for branch in branches for i in branch.sampled]
    return logits[row_of, place]
