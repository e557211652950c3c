import pytest
import torch

from groupmesh_trainer.algorithms import advantages, kl_penalty, policy_loss
from tests.support.builders import shared_rows


def tensor(values, **options):
    return None if values is None else torch.tensor(values, dtype=torch.float64, **options)


def close(actual, expected):
    torch.testing.assert_close(actual, tensor(expected), atol=1e-6, rtol=0)


def test_advantages():
    for row in shared_rows("algorithms/advantages.jsonl"):
        inputs = tensor(row["token_rewards"]), tensor(row["mask"]), row["groups"]
        close(advantages(row["estimator"], *inputs, **row["options"]), row["expected"])


def test_losses_and_their_gradients():
    for row in shared_rows("algorithms/policy_losses.jsonl"):
        log_probs = tensor(row["log_probs"], requires_grad=True)
        names = ("old_log_probs", "advantages", "mask", "rollout_weights")
        loss, metrics = policy_loss(
            row["loss"],
            log_probs=log_probs,
            aggregation=row["aggregation"],
            **{name: tensor(row[name]) for name in names},
            **row["options"],
        )
        loss.backward()
        close(loss, row["expected"])
        close(log_probs.grad, row["expected_grad"])
        for name, value in row["expected_metrics"].items():
            assert metrics[name] == pytest.approx(value, abs=1e-6)


def test_kl_penalties_and_their_gradients():
    for row in shared_rows("algorithms/kl.jsonl"):
        log_probs = tensor(row["log_probs"], requires_grad=True)
        penalty = kl_penalty(row["kind"], log_probs, tensor(row["ref_log_probs"]))
        penalty.sum().backward()
        close(penalty, row["expected"])
        close(log_probs.grad, row["expected_grad"])
