import pytest
import torch
from peft import PeftModel

from groupmesh.errors import UserError
from groupmesh.v1.types_pb2 import PolicyVersion
from tests.support.builders import random_groups
from tests.support.gradients import (
    assert_same,
    make_learner,
    run_case,
    samples_of,
)
from tests.support.models import ARCHITECTURES, TUNED, plain_log_probs, plain_model


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all weights"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logprobs_and_gradient_equal_plain_transformers(tiny, tmp_path, architecture, lora):
    """The reference runs every episode alone and unskipped, and loads our adapter with PEFT."""
    learner = make_learner(tiny(architecture), trainer__lora=lora, rollout__temperature=0.7)
    assert learner.policy.packed == (architecture in TUNED)
    model = plain_model(tiny(architecture))
    if lora is not None:
        learner.publish(tmp_path / "adapter", PolicyVersion())
        model = PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True).eval()
    groups = random_groups()
    samples = samples_of(groups)
    expected = [
        plain_log_probs(model, b.prompt, b.tokens, 0.7)[list(b.targets)]
        for sample in samples
        for b in sample.branches
    ]
    total = sum(-e.advantages[0] * x.sum() for e, x in zip(samples, expected, strict=True))
    (total / sum(map(len, expected))).backward()

    assert_same(learner.policy.log_probs(samples)[0], torch.cat(expected))
    metrics = learner.learn(groups)
    assert metrics["trained_tokens"] < sum(map(len, expected))
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    assert_same(learner.optimizer.gradient, gradient)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("llama", "float16"), *((kind, "bfloat16") for kind in ("llama", "gpt_oss", "qwen3_5_text"))],
)
def test_mixed_precision_is_close_to_float32(tiny, kind, dtype):
    gradient, _ = run_case(tiny(kind), "token-mean", dtype=dtype)
    assert_same(gradient, run_case(tiny(kind), "token-mean")[0], tolerance=0.07)


def test_the_reference_for_all_weights_stays_the_base_model(tiny):
    options = {"algorithm__kl_coef": 0.1, "trainer__learning_rate": 0.01}
    learner = make_learner(tiny(), trainer__lora=None, **options)
    assert learner.learn(random_groups())["kl_loss"] == pytest.approx(0, abs=1e-9)
    assert learner.learn(random_groups(first_slot=4))["kl_loss"] > 1e-3


def test_the_reference_for_all_weights_is_kept_in_the_runs_precision(tiny):
    learner = make_learner(tiny(), trainer__lora=None, dtype="bfloat16", algorithm__kl_coef=0.1)
    assert {p.dtype for p in learner.policy.frozen_parameters()} == {torch.bfloat16}
    assert learner.learn(random_groups())["kl_loss"] < 1e-4


def test_an_unknown_lora_target_names_the_real_ones(tiny):
    with pytest.raises(UserError, match=r"trainer.lora.targets.*Did you mean 'q_proj'"):
        make_learner(tiny(), trainer__lora={"targets": ["qproj"]})


@pytest.mark.parametrize("architecture", ["mixtral", "llama", "mamba"])
def test_the_run_says_that_an_adapter_leaves_experts_alone(tiny, architecture, caplog):
    make_learner(tiny(architecture))
    assert ("LoRA leaves the experts" in caplog.text) == (architecture == "mixtral")
