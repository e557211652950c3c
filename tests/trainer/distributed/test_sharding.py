import pytest
import torch
from torch import distributed

from groupmesh.runs.checkpoints import latest_checkpoint
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.distributed.parts import local_part
from groupmesh_trainer.distributed.ranks import Ranks
from tests.support.builders import random_groups
from tests.support.gradients import CPU, make_learner, run_case


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (ranks := Ranks(CPU)).join(distributed.HashStore(), even_alone=True)
    yield ranks
    distributed.destroy_process_group()


def test_no_rounded_copy_of_the_layers_waits_for_the_backward_pass(tiny, ranks):
    learner = make_learner(tiny(), ranks, trainer__lora=None, trainer__shard=True, dtype="bfloat16")
    matrices, saved = {(48, 32), (32, 48)}, []
    accumulate = learner.optimizer.accumulate

    def before_backward(loss):
        kept = [x for x in saved if tuple(x.shape) in matrices]
        assert len(kept) >= 6 and not any(x.untyped_storage().nbytes() for x in kept)
        accumulate(loss)

    learner.optimizer.accumulate = before_backward
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        assert learner.learn(random_groups())["grad_norm"] > 0


@pytest.mark.parametrize("case", ["extra terms", "all weights"])
def test_sharded_bfloat16_is_close_to_float32(tiny, ranks, case):
    actual, _ = run_case(tiny(), case, ranks, trainer__shard=True, dtype="bfloat16")
    expected, _ = run_case(tiny(), case)
    assert actual.dtype == torch.float32 and (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all weights"])
def test_shards_leave_their_device_are_saved_meanwhile_and_come_back(tiny, ranks, tmp_path, lora):
    """The CPU stands for the device here, because FSDP does not run on the pretend GPU."""
    options = {"trainer__lora": lora, "trainer__shard": True, "trainer__learning_rate": 0.01}
    stays, moves, resumed = (make_learner(tiny(), ranks, **options) for _ in range(3))
    for learner in (stays, moves):
        learner.learn(random_groups())
    device, moves.policy.device = moves.policy.device, torch.device("cuda")
    moves.offload()
    moves.policy.device = device
    with torch.no_grad():
        held = [local_part(p).untyped_storage() for p in moves.policy.model.parameters()]
    moves.save(tmp_path / "1-aa", PolicyVersion(step=1))
    moves.saver.wait()
    assert not any(storage.nbytes() for storage in held)
    resumed.restore(latest_checkpoint(tmp_path))
    for learner in (stays, moves, resumed):
        learner.learn(random_groups(seed=1, first_slot=4))
    for name, expected in stays.policy.parameters.items():
        for learner in (moves, resumed):
            assert torch.equal(local_part(learner.policy.parameters[name]), local_part(expected))
