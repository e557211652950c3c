import random

import pytest
import torch

from groupmesh_trainer.model.attention import PaddedAttention, TokenSpan
from groupmesh_trainer.model.compiled_attention import CompiledAttention


def random_tree(chance):
    """Each span branches off any place in an earlier one, or starts anew."""
    spans, tokens = [], 0
    for _ in range(chance.randint(1, 7)):
        earlier = chance.choice([[], *(span.context for span in spans)])
        length = chance.choice((1, 2, 17, 33, 100))
        own = range(tokens, tokens := tokens + length)
        spans.append(TokenSpan([*earlier[: chance.randint(0, len(earlier))], *own], length))
    return spans, tokens


def by_definition(spans, window, query, key, value, scale):
    hidden = torch.ones(len(query), len(query), dtype=torch.bool)
    for context, length in spans:
        for end in range(len(context) - length + 1, len(context) + 1):
            hidden[context[end - 1], context[:end][-window:]] = False
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query, key).masked_fill(hidden, -torch.inf) * scale
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1), value)


def with_gradients(attend, given, upstream):
    inputs = [x.clone().requires_grad_() for x in given]
    output = attend(*inputs, 0.3)
    return output.detach(), *torch.autograd.grad(output, inputs, upstream)


@pytest.mark.parametrize("seed", range(25))
def test_outputs_and_gradients_are_those_of_the_definition(seed, threads, avx_dtype):
    torch.manual_seed(seed)
    chance = random.Random(seed)
    (spans, tokens), window = random_tree(chance), chance.choice((0, 0, 1, 9, 40))
    key_heads, sharing = chance.choice((1, 3)), chance.choice((1, 3, 7))
    width, heads = chance.choice((6, 16, 72)), key_heads * sharing
    *given, upstream = (torch.randn(tokens, n, width) for n in (heads, key_heads, key_heads, heads))
    given[0] *= chance.choice((1, 30))  # Then most weights vanish.
    *given, upstream = (x.to(avx_dtype) for x in (*given, upstream))
    expected = with_gradients(
        lambda *inputs: by_definition(spans, window, *inputs),
        [x.double() for x in given],
        upstream.double(),
    )
    cut = [span.within(window) for span in spans]
    compiled = CompiledAttention(cut, sharing, window)
    wide, found = [x.float() for x in given], with_gradients(compiled.attend, given, upstream)
    padded = PaddedAttention(cut, wide[0], key_heads, window).attend
    for results in (found, with_gradients(padded, wide, upstream.float())):
        for value, right in zip(results, expected, strict=True):
            rounding = 1e-4 + torch.finfo(value.dtype).eps / 2
            assert (value - right).abs().max() < 2e-3 + rounding * right.abs().max()
    torch.set_num_threads(1)
    assert all(map(torch.equal, found, with_gradients(compiled.attend, given, upstream)))


@pytest.mark.parametrize("spoiled", range(3))
def test_a_nan_stays_one_and_stays_in_its_branch(spoiled, avx_dtype):
    spans = [TokenSpan([0, 1], 2), TokenSpan([0, 1, 2], 1), TokenSpan([0, 1, 3], 1)]
    given = [torch.ones(4, 1, 8, dtype=avx_dtype) for _ in range(3)]
    given[spoiled][2] = torch.nan
    output = CompiledAttention(spans, 1).attend(*given, 1.0)
    assert output.isnan().any(-1)[:, 0].tolist() == [False, False, True, False]
