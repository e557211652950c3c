"""The runner for Llama-style decoders: one batch that rows join and leave at any step."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from groupmesh.models.weights import Weights
from groupmesh_services.engine.decoder import Decoder
from groupmesh_services.engine.runner import TokenIds

_ROW_STEP, _LENGTH_STEP = 8, 64


@dataclass
class _Row:
    prompt: TokenIds
    # The state after the prompt, from which a sibling that arrives later takes its first token.
    prompt_hidden: Tensor
    length: int


class TunedRunner:
    def __init__(self, model: Any) -> None:
        self._decoder = Decoder(model)
        self._rows: list[_Row] = []
        # [layers, rows, keys' heads then values' heads, positions, width]
        self._cache: Tensor | None = None
        self.prefilled_tokens = 0

    def load(self, weights: Weights) -> None:
        self._decoder.load(weights)

    def add(self, prompts: Sequence[TokenIds]) -> Tensor:
        first = len(self._rows)
        cache = self._reserve(first + len(prompts), max(map(len, prompts)))
        source = {row.prompt: index for index, row in enumerate(self._rows)}
        hidden = {row.prompt: row.prompt_hidden for row in self._rows}
        for index, prompt in enumerate(prompts, first):
            source.setdefault(prompt, index)
        if new := {prompt: index for prompt, index in source.items() if index >= first}:
            hidden.update(zip(new, self._prefill(new, cache), strict=True))
        for index, prompt in enumerate(prompts, first):
            if source[prompt] != index:
                cache[:, index, :, : len(prompt)] = cache[:, source[prompt], :, : len(prompt)]
            self._rows.append(_Row(prompt, hidden[prompt], len(prompt)))
        return self._decoder.logits(torch.stack([hidden[prompt] for prompt in prompts]))

    def step(self, tokens: Sequence[int]) -> Tensor:
        count, kv_heads = len(self._rows), self._decoder.kv_heads
        span = max(row.length for row in self._rows) + 1
        cache = self._reserve(count, span)
        positions = self._tensor([row.length for row in self._rows])
        every_row = self._tensor(range(count))
        unwritten = self._tensor(range(span)) > positions[:, None]
        mask = cache.new_zeros(count, span).masked_fill_(unwritten, -torch.inf)[:, None, None]

        def attend(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
            cache[layer][every_row, :, positions] = keys_values
            keys, values = cache[layer, :count, :, :span].chunk(2, 1)
            # The heads that share a key head pose as positions, so that it is read once.
            grouped = queries.unflatten(1, (kv_heads, -1))
            return scaled_dot_product_attention(grouped, keys, values, mask).flatten(1)

        hidden = self._decoder.hidden(self._tensor(tokens), positions, attend)
        for row in self._rows:
            row.length += 1
        return self._decoder.logits(hidden)

    def keep(self, rows: Sequence[int]) -> None:
        moved = [(new, old) for new, old in enumerate(rows) if new != old]
        if moved and self._cache is not None:
            targets, sources = map(list, zip(*moved, strict=True))
            self._cache[:, targets] = self._cache[:, sources]
        self._rows = [self._rows[index] for index in rows]
        if not rows:
            self._cache = None

    def _prefill(self, rows: dict[TokenIds, int], cache: Tensor) -> Tensor:
        """Runs the prompts end to end in one pass. Returns the last hidden state of each."""
        lengths = [len(prompt) for prompt in rows]
        self.prefilled_tokens += sum(lengths)

        def attend(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
            outputs = []
            for row, q, kv in zip(
                rows.values(), queries.split(lengths), keys_values.split(lengths), strict=True
            ):
                cache[layer, row, :, : len(kv)] = kv.transpose(0, 1)
                keys, values = kv.transpose(0, 1)[None].chunk(2, 1)
                output = scaled_dot_product_attention(
                    q.transpose(0, 1)[None], keys, values, is_causal=True, enable_gqa=True
                )
                outputs.append(output[0].transpose(0, 1).flatten(1))
            return torch.cat(outputs)

        tokens = self._tensor([token for prompt in rows for token in prompt])
        positions = self._tensor([position for n in lengths for position in range(n)])
        ends = [end - 1 for end in itertools.accumulate(lengths)]
        return self._decoder.hidden(tokens, positions, attend)[ends]

    def _reserve(self, rows: int, length: int) -> Tensor:
        """Growing one way also trims the other to what is in use, so the size tracks the batch."""
        old, decoder = self._cache, self._decoder
        if old is not None and rows <= old.shape[1] and length <= old.shape[3]:
            return old
        used = max((row.length for row in self._rows), default=0)
        # Zeros, because a masked NaN would still spoil the attention's sum.
        self._cache = decoder.embedding.new_zeros(
            decoder.depth,
            rows + -rows % _ROW_STEP,
            2 * decoder.kv_heads,
            max(length, used) + _LENGTH_STEP,
            decoder.width,
        )
        if old is not None:
            live = len(self._rows)
            self._cache[:, :live, :, :used] = old[:, :live, :, :used]
        return self._cache

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self._decoder.embedding.device)
