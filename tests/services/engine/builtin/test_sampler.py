import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from groupmesh.models.nucleus import outside_nucleus
from groupmesh_services.engine.builtin.sampler import sample

CHANCES = {3: 0.4, 200: 0.3, 300: 0.2, 599: 0.1}


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "expected"),
    [
        (1, 1, 0, CHANCES),
        (0.5, 1, 0, {3: 16 / 30, 200: 9 / 30, 300: 4 / 30, 599: 1 / 30}),
        (1, 0.6, 0, {3: 4 / 7, 200: 3 / 7}),
        (1, 1, 3, {3: 4 / 9, 200: 3 / 9, 300: 2 / 9}),
        # Of the three, two hold 78%. Of all four they would hold only 70%.
        (1, 0.75, 3, {3: 4 / 7, 200: 3 / 7}),
    ],
)
def test_tokens_follow_the_distribution_that_their_logprobs_state(
    temperature, top_p, top_k, expected
):
    logits = torch.full((6000, 600), -math.inf)
    logits[:, list(CHANCES)] = torch.tensor(list(CHANCES.values())).log()
    rows = [
        SimpleNamespace(
            mask=None,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            top_logprobs=3,
            random=np.random.default_rng(seed),
        )
        for seed in range(6000)
    ]
    tokens, logprobs, top_ids, top_logprobs = zip(*sample(logits, rows), strict=True)
    listed = {t: math.exp(p) for t, p in zip(top_ids[0], top_logprobs[0], strict=True) if p > -9999}
    assert listed == pytest.approx(dict(list(expected.items())[:3]))
    assert {t: n / 6000 for t, n in Counter(tokens).items()} == pytest.approx(expected, abs=0.02)
    assert dict(zip(tokens, map(math.exp, logprobs), strict=True)) == pytest.approx(expected)


@pytest.mark.parametrize("spread", [0.3, 8])
def test_the_nucleus_is_the_smallest_set_with_enough_mass(spread):
    torch.manual_seed(0)
    logits = spread * torch.randn(20, 3000, dtype=torch.float64)
    kept = logits.softmax(-1).masked_fill(outside_nucleus(logits, 0.9), 0)
    smallest = kept.masked_fill(kept == 0, 1).amin(-1)
    assert (kept.sum(-1) >= 0.9).all() and (kept.sum(-1) - smallest < 0.9).all()
