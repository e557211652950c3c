"""Packs branches end to end, each shared prefix once, and attends as if every one stood alone."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from groupmesh.models.linear_attention import replace_linear_attention
from groupmesh.models.native import avx
from groupmesh.vision.encoder import EncodedInputs, positions
from groupmesh.vision.patches import Token
from groupmesh_trainer.data.prefix_tree import PrefixTree
from groupmesh_trainer.data.sample import Branch
from groupmesh_trainer.model import attention
from groupmesh_trainer.model.compiled_attention import CompiledAttention
from groupmesh_trainer.model.recurrence import TreeRecurrence

_PACKED_ATTENTION = "groupmesh_packed"
_Part = attention.PaddedAttention | attention.VarlenAttention | CompiledAttention


class Pack:
    def __init__(
        self,
        branches: Sequence[Branch],
        device: torch.device,
        encoded: EncodedInputs,
        axes: int,
        flash: bool = False,
    ) -> None:
        tree = PrefixTree()
        tokens: list[Token] = []
        position_ids = []
        spans, predictors, paths = [], [], []
        # Prompts first, since they are alike in length, as are the answers that follow.
        prompts = [Branch(prompt, (), ()) for prompt in dict.fromkeys(b.prompt for b in branches)]
        for branch in (*prompts, *branches):
            indices = tree.add(branch)
            paths.append((indices, len(branch.prompt)))
            if new := len(tree) - len(tokens):
                read = branch.prompt + branch.tokens[:-1]
                tokens += read[-new:]
                position_ids.append(positions(read, encoded, axes)[:, -new:])
                spans.append(attention.TokenSpan(indices, new))
            predictors += [indices[len(branch.prompt) - 1 + index] for index in branch.targets]

        self.tokens = tokens
        #: The position ids are [axes, tokens].
        self.position_ids = torch.cat(position_ids, 1).to(device)
        #: Each target is predicted by the output at its index here.
        self.predictors = torch.tensor(predictors, device=device)
        self._spans, self._paths, self._flash = spans, paths, flash
        self._parts: dict[int, list[_Part]] = {}

    @cached_property
    def recurrence(self) -> TreeRecurrence:
        return TreeRecurrence(self._paths, len(self.tokens), self.predictors.device)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Computes attention, from and to [tokens, heads, width]."""
        if window not in self._parts:
            self._parts[window] = self._plan(query, key.shape[1], window, sinks is not None)
        query, key, value = (x.contiguous() for x in (query, key, value))
        outputs = [part.attend(query, key, value, scale, sinks) for part in self._parts[window]]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _plan(self, query: Tensor, key_heads: int, window: int, has_sinks: bool) -> list[_Part]:
        spans = [span.within(window) for span in self._spans]
        if self._flash:
            return [attention.VarlenAttention.of(spans, query.device, window)]
        if avx.suits(query) and not has_sinks:
            return [CompiledAttention(spans, query.shape[1] // key_heads, window)]
        runs = attention.similar_spans(spans)
        return [attention.PaddedAttention(run, query, key_heads, window) for run in runs]


def take_packs(decoder: Any) -> None:
    """Makes transformers' layers compute a `Pack`, which their caller passes as `pack`."""
    decoder.set_attn_implementation(_PACKED_ATTENTION)
    replace_linear_attention(decoder)


def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    pack: Pack,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    with torch.autocast(value.device.type, enabled=False):
        return pack.attend(query, key, value, scaling, sliding_window or 0, s_aux)[None], None


AttentionInterface.register(_PACKED_ATTENTION, _packed_attention)
