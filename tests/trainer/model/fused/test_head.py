from functools import partial

import pytest
import torch

from groupmesh.models.native import pointwise
from groupmesh_trainer.model.distribution import Distribution
from groupmesh_trainer.model.fused import head


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 1), (1.3, 0.7)])
@pytest.mark.parametrize("spread", [0.1, 3])
def test_logprobs_entropies_and_gradient_equal_autograds(temperature, top_p, spread, monkeypatch):
    monkeypatch.setattr(head, "_CACHED_LOGITS", 400)
    torch.manual_seed(0)
    distribution, matrix = Distribution(temperature, top_p), spread * torch.randn(100, 16)
    states, targets = torch.randn(11, 16, requires_grad=True), torch.randint(100, [11])
    weights, results = torch.randn(11), []
    for log_probs, entropy in (
        head.LogProbs.apply(states, targets, 0 * targets, matrix, distribution),
        distribution.measure(states @ matrix.T, targets, 0 * targets),
    ):
        results.append([log_probs, entropy, *torch.autograd.grad(log_probs, states, weights)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", pointwise.DTYPES, ids=str)
@pytest.mark.parametrize("size", [1, 37, 150_001])
@pytest.mark.parametrize("temperature", [0.05, 1, 1.7])
def test_the_kernel_is_as_exact_as_its_output_can_be(dtype, size, temperature, threads):
    torch.manual_seed(size)
    logits, targets = (3 * torch.randn(6, size) + 50).to(dtype), torch.randint(size, [6])
    logits[0, targets[0]] = 75  # It is near certain.
    logits[1, targets[1]] = -900
    logits[2, -1] = torch.nan
    exact = (logits.double() / temperature).requires_grad_()
    every = exact.log_softmax(-1)
    expected = every.gather(1, targets[:, None])[:, 0], -(every.exp() * every).sum(-1)
    (-expected[0].sum()).backward()
    found = pointwise.log_probs(logits, targets, temperature)
    close = partial(torch.testing.assert_close, equal_nan=True, check_dtype=False)
    close(found, expected, rtol=1e-5, atol=1e-6)
    close(logits, exact.grad, rtol=2e-5 + torch.finfo(dtype).eps / 2, atol=1e-6)


@pytest.mark.parametrize("target", [-1, 5])
def test_the_kernel_refuses_a_token_outside_the_vocabulary(target):
    with pytest.raises(IndexError, match="outside the vocabulary of 5"):
        pointwise.log_probs(torch.zeros(1, 5), torch.tensor([target]), 1)
