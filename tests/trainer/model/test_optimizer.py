import math

import pytest
import torch

from groupmesh_trainer.loop.update import learning_rate
from tests.support.builders import make_config, random_groups
from tests.support.gradients import (
    make_learner,
)


def test_a_tiny_learning_rate_moves_the_master_weights(tiny):
    learner = make_learner(
        tiny(), dtype="bfloat16", trainer__lora=None, trainer__learning_rate=1e-6
    )
    weight = learner.policy.parameters["model.norm.weight"]
    before = weight.detach().clone()
    learner.learn(random_groups())
    assert (weight != before).float().mean() > 0.9


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(tiny):
    learner = make_learner(tiny(), trainer__learning_rate=0.1)
    parameters = list(learner.policy.parameters.values())
    before = [p.detach().clone() for p in parameters]
    parameters[0].register_hook(lambda gradient: gradient * math.nan)
    assert learner.learn(random_groups())["skipped_updates"] == 1
    assert all(map(torch.equal, parameters, before))


def test_clipping_reports_the_norm_before_it(tiny):
    learner = make_learner(tiny(), trainer__max_grad_norm=0.01)
    assert learner.learn(random_groups())["grad_norm"] > 0.1
    assert learner.optimizer.gradient.norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(schedule, rates):
    trainer = {"steps": 5, "warmup_steps": 2, "learning_rate": 1, "schedule": schedule}
    settings = make_config(trainer=trainer).trainer
    assert [learning_rate(settings, step) for step in range(1, 6)] == pytest.approx(rates)
