"""Computes a model's logprobs of the targets, under the distribution that the sampler used."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from groupmesh.memory.sizing import KEPT_LOGITS, logit_rows
from groupmesh.models.grammars import Grammars
from groupmesh.models.token_masks import stack_masks
from groupmesh.vision.encoder import EncodedInputs, embed, position_ids, positions
from groupmesh.vision.patches import Token
from groupmesh_trainer.data.sample import Branch
from groupmesh_trainer.model.constraints import target_masks
from groupmesh_trainer.model.distribution import Distribution
from groupmesh_trainer.model.fused.decoder import FusedDecoder
from groupmesh_trainer.model.fused.head import LogProbs
from groupmesh_trainer.model.packing import Pack
from groupmesh_trainer.model.routing import RoutingMeter
from groupmesh_trainer.model.vision import VisionInputs

_Head = Callable[[Tensor], Tensor]
_Measure = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class LogProbModel:
    def __init__(
        self,
        model: Any,
        device: torch.device,
        packed: bool,
        vision: VisionInputs | None,
        fused: FusedDecoder | None,
        flash: bool,
        grammars: Grammars,
        has_frozen_head: bool,
    ) -> None:
        self.routing, self._has_frozen_head = RoutingMeter(model), has_frozen_head
        self._fused, self._flash, self._grammars = fused, flash, grammars
        self.model, self._device, self._packed, self.vision = model, device, packed, vision
        self._axes = vision.encoder.family.axes if vision else 1

    def __call__(
        self,
        branches: Sequence[Branch],
        distribution: Distribution,
        others: Sequence[Sequence[int]] = (),
    ) -> tuple[Tensor, Tensor]:
        """Returns logprobs and entropies, flat and in the order of the branches. With k `others`
        for each target, the logprobs are [targets, 1 + k]."""
        model, device = self.model, self._device
        encoded = self.vision.encode(branches) if self.vision else {}
        ids = [n for b in branches for n in b.labels or map(b.tokens.__getitem__, b.targets)]
        targets = torch.tensor(ids, device=device)
        if others:
            targets = torch.cat([targets[:, None], torch.tensor(others, device=device)], 1)
        vocabulary = 1 if distribution.is_value else model.get_input_embeddings().num_embeddings
        mask_ids = targets.new_zeros(len(targets))
        is_sampled = not (distribution.is_value or distribution.greedy)
        if is_sampled and any(branch.constraints for branch in branches):
            masks, indices = target_masks(branches, self._grammars)
            distribution = replace(distribution, masks=stack_masks(masks, vocabulary, device))
            mask_ids = targets.new_tensor(indices)
        head: _Head
        copies = None
        if self._packed:
            states, predictors = self._packed_states(branches, encoded)
            # Samples that have not yet parted have the same logprob, which is computed once.
            keys = torch.column_stack([predictors, mask_ids, targets])
            keys, copies = keys.unique(dim=0, return_inverse=True)
            states, head = states.index_select(0, keys[:, 0]), model.lm_head
            mask_ids, targets = keys[:, 1], (keys[:, 2:] if others else keys[:, 2]).contiguous()
        else:
            states, head = self._padded_logits(branches, encoded), torch.nn.Identity()

        rows = logit_rows(vocabulary, device.type)
        measure = self._measurer(head, distribution, len(targets) * vocabulary, bool(others))
        parts = list(map(measure, states.split(rows), targets.split(rows), mask_ids.split(rows)))
        log_probs, entropy = (torch.cat(column) for column in zip(*parts, strict=True))
        return (log_probs, entropy) if copies is None else (log_probs[copies], entropy[copies])

    def _measurer(
        self, head: _Head, distribution: Distribution, logits: int, has_others: bool
    ) -> _Measure:
        """Returns a function from hidden states, targets and mask ids to logprobs and entropies."""

        def plainly(chunk: Tensor, targets: Tensor, mask_ids: Tensor) -> tuple[Tensor, Tensor]:
            return distribution.measure(head(chunk), targets, mask_ids)

        if not torch.is_grad_enabled():
            return plainly
        if self._has_frozen_head and not (
            distribution.entropy_gradient or distribution.is_value or has_others
        ):
            weight = self.model.lm_head.weight
            return lambda x, *rest: LogProbs.apply(x.to(weight.dtype), *rest, weight, distribution)
        if logits > KEPT_LOGITS:
            return lambda *given: checkpoint(plainly, *given, use_reentrant=False)
        return plainly

    def _embed(self, tokens: Sequence[Token], encoded: EncodedInputs) -> Tensor:
        embedded = embed(self.model.get_input_embeddings(), tokens, encoded, self._device)
        return self.vision.anchored(embedded) if self.vision else embedded

    def _packed_states(
        self, branches: Sequence[Branch], encoded: EncodedInputs
    ) -> tuple[Tensor, Tensor]:
        """Returns the pack's hidden states, and the index of the one that predicts each target."""
        pack = Pack(branches, self._device, encoded, self._axes, self._flash)
        embedded = self._embed(pack.tokens, encoded)
        if self._fused:
            return self._fused(embedded, pack), pack.predictors
        with self.routing.watching(pack):
            states: Tensor = self.model.get_decoder()(
                inputs_embeds=embedded[None],
                position_ids=position_ids(pack.position_ids[:, None]),
                use_cache=False,
                pack=pack,
            ).last_hidden_state
        return states[0], pack.predictors

    def _padded_logits(self, branches: Sequence[Branch], encoded: EncodedInputs) -> Tensor:
        """Runs any causal model. Padding is on the right, where no real token attends to it."""
        device, read = self._device, [b.prompt + b.tokens[:-1] for b in branches]
        rows = [
            self._embed(r, encoded) if self.vision else torch.tensor(r, device=device) for r in read
        ]
        given = {
            "inputs_embeds" if self.vision else "input_ids": pad_sequence(rows, batch_first=True),
            "attention_mask": pad_sequence(
                [torch.ones(len(row), dtype=torch.long, device=device) for row in rows], True
            ),
        }
        if self._axes > 1:
            by_row = [positions(tokens, encoded, self._axes).T for tokens in read]
            given["position_ids"] = pad_sequence(by_row, True).permute(2, 0, 1).to(device)
        logits: Tensor = self.model(**given, use_cache=False).logits
        row_of = [row for row, branch in enumerate(branches) for _ in branch.targets]
        column = [len(branch.prompt) - 1 + i for branch in branches for i in branch.targets]
        return logits[row_of, column]
