"""What only a GPU can show. `make check-gpu` runs it."""

import json
import os

import pytest
import torch
from torch.nn.attention import varlen

from groupmesh.models.loading import pick_device
from groupmesh_trainer import attention
from groupmesh_trainer.ranks import Ranks
from tests.support.builders import random_groups
from tests.support.commands import Project
from tests.support.engines import WIDE_HEADS
from tests.support.gradients import make_learner
from tests.support.models import make_model
from tests.support.schedulers import Driver

pytestmark = pytest.mark.long
VLLM = {"kind": "vllm", "command": os.environ.get("GROUPMESH_TEST_VLLM", "vllm"), "gpu_share": 0.2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    assert torch.cuda.is_available(), "torch finds no GPU"
    return make_model(tmp_path_factory.mktemp("model"), **WIDE_HEADS)


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all weights"])
def test_variable_length_attention_gives_the_update_of_masked_attention(model, lora, monkeypatch):
    def gradient():
        learner = make_learner(model, Ranks(pick_device()), dtype="bfloat16", trainer__lora=lora)
        learner.learn(random_groups())
        return learner.optimizer.gradient

    calls, kernel = [], varlen.varlen_attn
    monkeypatch.setattr(varlen, "varlen_attn", lambda *a, **k: calls.append(1) or kernel(*a, **k))
    ragged = gradient()
    monkeypatch.setattr(attention, "has_flash", lambda states: False)
    masked = gradient()
    assert calls and (ragged - masked).norm() < 0.05 * masked.norm()


def test_the_built_in_engine_gives_its_memory_back_and_wakes_the_same(model):
    driver = Driver(model, device=pick_device())
    before, held = driver.sample([5, 6, 7], 20), torch.cuda.memory_allocated()
    driver.scheduler.release_memory()
    weights = (model / "model.safetensors").stat().st_size
    assert torch.cuda.memory_allocated() < held - 0.9 * weights
    assert driver.sample([5, 6, 7], 20).token_ids == before.token_ids


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all weights"])
@pytest.mark.parametrize("engine", [{"kind": "builtin"}, VLLM], ids=["builtin", "vllm"])
@pytest.mark.timeout(900)
def test_fsdp_over_nccl_and_an_engine_that_sleeps_follow_each_other(
    model, tmp_path, engine, lora, record_property
):
    """With one GPU, the one rank still shards and joins an NCCL group."""
    ranks = min(torch.cuda.device_count(), 2) or 1
    trainer = {"steps": 8, "lora": lora, "shard": True, "processes": ranks}
    trainer |= {"learning_rate": 0.002 if lora is None else 0.02}
    engine = engine | {"share_gpu": True, "probe": True}
    project = Project(tmp_path, model, dtype="bfloat16")
    project.train(f"trainer={json.dumps(trainer)}", f"engine={json.dumps(engine)}")
    project.assert_accounted(8)
    lines = project.lines("metrics")
    gap, rewards = max(line["logprob_gap"] for line in lines), [x["reward_mean"] for x in lines]
    assert gap < 0.1 and sum(rewards[-2:]) > sum(rewards[:2])
    record_property("figures", f"{ranks} ranks, logprob_gap at most {gap:.3f}")
