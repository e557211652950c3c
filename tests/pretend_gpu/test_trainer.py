import gc

import pytest
import torch
from torch import distributed

from groupmesh.config.algorithm import Algorithm
from groupmesh.runs.checkpoints import latest_checkpoint
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.model import attention, packing
from tests.support.builders import random_groups
from tests.support.gradients import CASES, gradient_of, make_learner, run_case, samples_of
from tests.support.models import ARCHITECTURES
from tests.support.pretend_cuda import allocated_bytes

pytestmark = pytest.mark.pretend_gpu
BOTH = pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all weights"])


def assert_as_on_a_cpu(model, gpu, case="token-mean", tolerance=1e-4, **options):
    actual, _ = run_case(model, case, Ranks(gpu), **options)
    expected, _ = run_case(model, case, **options | {"dtype": "float32"})
    assert actual.is_cuda and (actual.cpu() - expected).norm() < tolerance * expected.norm()


@BOTH
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_has_the_gradient_that_it_has_on_a_cpu(tiny, gpu, architecture, lora):
    assert_as_on_a_cpu(
        tiny(architecture), gpu, trainer__lora=lora, rollout__top_p=0.9, rollout__top_k=200
    )


@pytest.mark.parametrize(
    "case", ["gspo", "extra terms", "epochs", "seq-mean-token-mean", "ppo", "score centering"]
)
def test_each_loss_has_the_gradient_that_it_has_on_a_cpu(tiny, gpu, case):
    assert case in CASES
    assert_as_on_a_cpu(tiny(), gpu, case, trainer__gradient_checkpointing=True)


@BOTH
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "gemma3_text"])
def test_flash_attention_gives_the_same_gradient(tiny, gpu, architecture, lora, monkeypatch):
    calls, attend = [], attention.VarlenAttention.attend
    monkeypatch.setattr(
        attention.VarlenAttention, "attend", lambda *a: calls.append(1) or attend(*a)
    )
    options = {"trainer__lora": lora, "dtype": "bfloat16"}
    assert_as_on_a_cpu(tiny(architecture), gpu, tolerance=0.05, **options)
    assert len(calls) == 3 + (architecture == "gemma3_text")  # Two layers, after the checks.


def test_a_tensor_that_is_left_on_the_host_fails_the_update(tiny, gpu, monkeypatch):
    make = packing.Pack.__init__

    def forgetful(pack, *arguments):
        make(pack, *arguments)
        pack.predictors = pack.predictors.cpu()

    monkeypatch.setattr(packing.Pack, "__init__", forgetful)
    run_case(tiny(), "token-mean")
    with pytest.raises(RuntimeError, match="at least two devices"):
        run_case(tiny(), "token-mean", Ranks(gpu))


@pytest.mark.parametrize("fault", ["wrong mask", "wrong gradient", "missing"])
def test_flash_attention_steps_aside_if_it_differs_or_fails(tiny, gpu, fault, monkeypatch, caplog):
    kernel = attention._varlen_attention()

    def faulty(query, key, value, *rest, **options):
        if fault == "missing":
            raise RuntimeError("no kernel image is available")
        if fault == "wrong mask":
            return kernel(query, key.roll(1, 0), value.roll(1, 0), *rest, **options)
        return kernel(query, key.detach() + 0 * key, value, *rest, **options)

    monkeypatch.setattr(attention, "_varlen_attention", lambda: faulty)
    assert_as_on_a_cpu(tiny(), gpu, tolerance=0.05, dtype="bfloat16")
    assert "FlashAttention steps aside" in caplog.text


@BOTH
def test_the_trainer_leaves_the_card_is_saved_meanwhile_and_goes_on(tiny, gpu, tmp_path, lora):
    options = {"trainer__lora": lora, "trainer__learning_rate": 0.01, "algorithm__kl_coef": 0.1}
    options |= {"engine__probe": True}
    stays, resumed = (make_learner(tiny(), Ranks(gpu), **options) for _ in range(2))
    stays.learn(random_groups())
    gc.collect()
    empty = allocated_bytes()
    moves = make_learner(tiny(), Ranks(gpu), **options)
    moves.learn(random_groups())
    held = allocated_bytes() - empty
    moves.offload()
    moves.save(tmp_path / "1-aa", PolicyVersion(step=1))
    moves.saver.wait()
    assert allocated_bytes() - empty < 0.01 * held
    resumed.offload()
    resumed.restore(latest_checkpoint(tmp_path))
    versions = []
    for number, learner in enumerate((stays, moves, resumed)):
        for step in (1, 2):
            learner.learn(random_groups(seed=step, first_slot=4 * step))
            if learner is moves:
                learner.offload()
        versions.append(learner.publish(tmp_path / f"weights-{number}", PolicyVersion()))
    assert len({version.digest for version in versions}) == 1 and versions[1].probe.logprobs


def test_a_gradient_that_is_accumulating_leaves_the_card_and_comes_back(tiny, gpu):
    learner, samples = make_learner(tiny(), Ranks(gpu)), samples_of(random_groups())
    learner.forward_backward(samples, Algorithm())
    once = gradient_of(learner).cpu()
    learner.offload()
    assert not learner.optimizer.gradient.untyped_storage().nbytes()
    learner.forward_backward(samples, Algorithm())
    assert once.norm() > 0 and torch.allclose(gradient_of(learner).cpu(), 2 * once, atol=1e-6)


def test_ranks_wait_for_each_other_on_the_host(tiny, gpu, monkeypatch):
    """torch sends objects through the host's backend if the process group has one."""
    backends, calls = [], set()
    monkeypatch.setattr(distributed, "init_process_group", lambda b, **_: backends.append(b))
    for name in ("scatter_object_list", "gather_object"):
        monkeypatch.setattr(distributed, name, lambda *_, name=name, **__: calls.add(name))
    monkeypatch.setattr(distributed, "all_reduce", lambda x, *_: calls.add(x.device.type))
    ranks = Ranks(gpu, 0, 2)
    ranks.join(distributed.HashStore())
    ranks.barrier()
    learner = make_learner(tiny(), ranks)
    assert not learner.should_stop()
    learner.offload()
    ranks.dismiss(True)
    assert backends == ["cpu:gloo,cuda:nccl"]
    assert calls == {"cpu", "scatter_object_list", "gather_object"}
