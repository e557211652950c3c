import random

import pytest
import torch

from groupmesh_trainer.data.sample import Branch, Sample
from groupmesh_trainer.model import recurrence
from tests.support.gradients import assert_same, make_learner
from tests.support.models import plain_log_probs, plain_model


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt_oss"])
@torch.no_grad()
def test_random_trees_of_branches_are_computed_as_if_each_stood_alone(tiny, kind, monkeypatch):
    """With two tokens to choose from, prompts and answers overlap in every way."""
    monkeypatch.setattr(recurrence, "_SMALL_BATCH", 8)
    policy, model = make_learner(tiny(kind), trainer__lora=None).policy, plain_model(tiny(kind))
    chance = random.Random(0)

    def tokens():
        return tuple(chance.choices([5, 6], k=chance.choice([1, 1, 2, 3, 9, 70])))

    for _ in range(4):
        prompts, answers = [tokens() for _ in range(4)], [tokens() for _ in range(8)]
        branches = [Branch(chance.choice(prompts), a, tuple(range(len(a)))) for a in answers]
        expected = [plain_log_probs(model, branch.prompt, branch.tokens) for branch in branches]
        assert_same(policy.log_probs([Sample(tuple(branches))])[0], torch.cat(expected))
