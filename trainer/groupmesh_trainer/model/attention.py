"""Computes causal attention for the spans of a pack, from and to [tokens, heads, width]."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, scaled_dot_product_attention

from groupmesh.memory.sizing import MOST_KEPT_KEYS
from groupmesh.models.architecture import attention_heads, sliding_window
from groupmesh.models.cuda import passes_check, require_close
from groupmesh.models.sinks import with_sinks

# Up to here, bfloat16 rounds a score by at most 1/16.
_LARGEST_ROUNDED_SCORE = 32


class TokenSpan(NamedTuple):
    """A span is the suffix of a branch that it shares with no earlier one."""

    context: list[int]  # These are the pack's indices of the whole branch, which it attends to.
    length: int

    def within(self, window: int) -> "TokenSpan":
        """Leaves out what none of its tokens sees. A window of 0 is none."""
        return TokenSpan(self.context[1 - window - self.length :], self.length) if window else self


class PaddedAttention:
    """Attends for several spans in one batched call, under an attention mask. Nothing else pads.

    The query heads that share a key head (GQA) pose as positions, so that the states are gathered
    straight into [spans * key heads, positions, width].
    """

    def __init__(
        self, spans: Sequence[TokenSpan], query: Tensor, key_heads: int, window: int = 0
    ) -> None:
        device, repeats = query.device, query.shape[1] // key_heads
        longest, most_keys = (max(s.length for s in spans), max(len(s.context) for s in spans))
        keys = [s.context + s.context[-1:] * (most_keys - len(s.context)) for s in spans]
        bounds = [[len(s.context) - s.length, s.length, s.context[-1]] for s in spans]
        prior, length, last = torch.tensor(bounds, device=device).T[..., None]
        nth, heads = torch.arange(longest, device=device), torch.arange(key_heads, device=device)

        def rows(indices: Tensor) -> Tensor:
            return (indices[:, None] * key_heads + heads[:, None]).flatten(0, 1)

        self._queries = rows((last - length + 1 + nth).minimum(last))
        self._keys = rows(torch.tensor(keys, device=device))
        outputs = torch.arange(self._queries.numel(), device=device).view(-1, key_heads, longest)
        self._real = outputs.mT[nth < length]
        # A query that only pads repeats the last real one, so that it has a key in its window.
        own, key = (
            (prior + nth.minimum(length - 1))[..., None],
            torch.arange(most_keys, device=device),
        )
        hidden = (key > own) | (key <= own - window) if window else key > own
        # torch's kernel is several times slower than this on a CPU in bfloat16.
        self._by_matmul = (
            query.is_cpu and query.dtype == torch.bfloat16 and most_keys <= MOST_KEPT_KEYS
        )
        # And its backward pass is so much slower in half precision than in float32.
        dtype = torch.float32 if query.is_cpu and not self._by_matmul else query.dtype
        self._mask = query.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
        if self._by_matmul:
            self._mask = self._mask.repeat_interleave(repeats, 1).repeat_interleave(key_heads, 0)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        width, row = key.shape[-1], query[0].numel() // key.shape[1]
        queries = embedding(self._queries, query.view(-1, row)).view(len(self._keys), -1, width)
        keys, values = (embedding(self._keys, x.view(-1, width)) for x in (key, value))
        mask = self._mask
        if sinks is not None:
            spans, longest = len(self._keys) // key.shape[1], self._queries.shape[1]
            own = sinks.view(key.shape[1], -1).repeat(spans, longest)[..., None]
            queries, keys, values, mask = with_sinks(queries, keys, values, mask, own, scale)
        if self._by_matmul:
            output = _scores(queries, keys, mask, scale).softmax(-1).to(value.dtype) @ values
        else:
            output = _by_kernel(queries, keys, values, mask, scale).to(value.dtype)
        output = output if sinks is None else output[..., :width]
        return embedding(self._real, output.reshape(-1, row)).view(len(self._real), -1, width)


def _by_kernel(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Calls torch's kernel with the heads apart again, so that one mask serves them all."""
    count, longest, _ = mask.shape
    queries, keys, values = (
        x.view(count, -1, *x.shape[1:]).to(mask.dtype) for x in (queries, keys, values)
    )
    apart = torch.unflatten(queries, 2, (longest, -1)).transpose(2, 3)
    if not keys.is_cpu:  # Or a GPU takes the kernel that keeps every score.
        keys, values = (x.repeat_interleave(apart.shape[2], 1) for x in (keys, values))
    output = scaled_dot_product_attention(
        apart.flatten(1, 2), keys, values, mask[:, None], scale=scale, enable_gqa=True
    )
    return output.reshape(apart.shape).transpose(2, 3)


def _scores(queries: Tensor, keys: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Returns the scores, in float32 if they are large, as when keys have a large bias."""
    scores = torch.baddbmm(mask, queries, keys.mT, alpha=scale)
    if scores.detach().amax(-1).abs_().max() <= _LARGEST_ROUNDED_SCORE:
        return scores
    return torch.baddbmm(mask.float(), queries.float(), keys.float().mT, alpha=scale)


def similar_spans(spans: Sequence[TokenSpan]) -> list[list[TokenSpan]]:
    """Returns runs of spans in which padding adds at most half to the work, unless it is small."""
    runs: list[list[TokenSpan]] = []
    work = queries = keys = 0
    for span in spans:
        own, context = span.length, len(span.context)
        work, queries, keys = work + own * context, max(queries, own), max(keys, context)
        if not runs or (len(runs[-1]) + 1) * queries * keys > max(1.5 * work, 2**14):
            runs.append([])
            work, queries, keys = own * context, own, context
        runs[-1].append(span)
    return runs


@dataclass(frozen=True)
class VarlenAttention:
    """Attends for all spans in one call of FlashAttention, with no padding and no mask. Its causal
    rule lines each span's last query up with its last key."""

    keys: Tensor  # These are the indices that each span attends to, end to end.
    query_ends: Tensor
    key_ends: Tensor
    longest: tuple[int, int]
    window: int

    @classmethod
    def of(
        cls, spans: Sequence[TokenSpan], device: torch.device, window: int = 0
    ) -> "VarlenAttention":
        lengths = [s.length for s in spans], [len(s.context) for s in spans]
        query_ends, key_ends = (
            torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device)
            for each in lengths
        )
        keys = torch.tensor([index for s in spans for index in s.context], device=device)
        return cls(keys, query_ends, key_ends, (max(lengths[0]), max(lengths[1])), window)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        assert sinks is None
        output = _varlen_attention()(
            query,
            key.index_select(0, self.keys),
            value.index_select(0, self.keys),
            self.query_ends,
            self.key_ends,
            *self.longest,
            scale=scale,
            window_size=(self.window - 1, 0),
        )
        assert isinstance(output, Tensor)
        return output


@cache
def _varlen_attention() -> Any:
    """Returns torch's variable-length kernel. Newer torch has to be told to allow GQA."""
    from torch.nn.attention.varlen import varlen_attn  # It takes long to import.

    must_be_told = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if must_be_told else varlen_attn


def flash_works(config: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Returns whether `VarlenAttention` can serve a model with this config, by trying it."""
    has_sinks = config.get_text_config().model_type == "gpt_oss"
    if device.type != "cuda" or dtype == torch.float32 or has_sinks:
        return False
    heads, key_heads, width = attention_heads(config)
    if width % 8 or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    check = partial(_compare_with_padded, (heads, key_heads, key_heads), width, dtype, device)
    windows = (0, 9) if sliding_window(config) else (0,)
    return all(passes_check("variable-length FlashAttention", partial(check, w)) for w in windows)


def _compare_with_padded(
    heads: Sequence[int], width: int, dtype: torch.dtype, device: torch.device, window: int
) -> None:
    """Compares outputs and gradients, for a prompt and two answers with fewer queries than keys."""
    prompt, generator = list(range(70)), torch.Generator()
    answers = [TokenSpan([*prompt, *own], len(own)) for own in (range(70, 73), range(73, 160))]
    spans = [TokenSpan(prompt, len(prompt)), *answers]
    *given, upstream = (
        torch.randn(160, count, width, generator=generator).to(device, dtype)
        for count in (*heads, heads[0])
    )

    def results(part: PaddedAttention | VarlenAttention, dtype: torch.dtype) -> tuple[Tensor, ...]:
        query, key, value = inputs = [x.to(dtype, copy=True).requires_grad_() for x in given]
        output = part.attend(query, key, value, width**-0.5)
        return output.detach(), *torch.autograd.grad(output, inputs, upstream.to(dtype))

    expected = results(PaddedAttention(spans, given[0].float(), heads[1], window), torch.float32)
    found = results(VarlenAttention.of(spans, device, window), dtype)
    for pair in zip(found, expected, strict=True):
        require_close(*pair)
