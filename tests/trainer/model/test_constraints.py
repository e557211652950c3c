import pytest
import torch
from peft import PeftModel

from groupmesh.models.chat import ChatFormat
from groupmesh.v1.types_pb2 import Group, PolicyVersion
from tests.support.builders import trajectory
from tests.support.gradients import assert_same, make_learner
from tests.support.models import plain_model


@pytest.mark.parametrize(
    ("architecture", "lora"), [("llama", {}), ("llama", None), ("gpt2", {})], ids=str
)
def test_the_gradient_is_that_of_a_softmax_over_what_the_grammar_allowed(
    tiny, tmp_path, architecture, lora
):
    """The episodes have the same tokens, so only their masks tell them apart in a pack."""
    learner = make_learner(tiny(architecture), trainer__lora=lora, rollout__temperature=0.7)
    model, chat = plain_model(tiny(architecture)), ChatFormat(tiny(architecture))
    if lora is not None:
        learner.publish(tmp_path / "adapter", PolicyVersion())
        model = PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True).eval()
    ids, episodes, total = chat.encode_text("xy"), [], 0
    logits = model(torch.tensor([[5, *ids, 9, *ids]])).logits[0] / 0.7
    for reward, allowed in [(0, "xy"), (1, "xyz"), (2, None)]:
        episodes.append(episode := trajectory([5], ids, [9], ids, reward=reward))
        mask = torch.zeros_like(logits)
        if allowed:  # Only the second turn.
            episode.grammars.append(f"start: /[{allowed}]{{3}}/")
            episode.sequences[0].segments[3].sampled.grammar = 1
            mask[3:] = -torch.inf
            mask[3:, chat.encode_text(allowed)] = 0
        total -= (reward - 1) * (logits + mask).log_softmax(-1)[[0, 1, 3, 4], ids * 2].sum()
    (total / 12).backward()
    learner.learn([Group(trajectories=episodes)])
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    assert_same(learner.optimizer.gradient, gradient)
