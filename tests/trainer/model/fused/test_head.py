import pytest
import torch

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
