import itertools

import pytest
import torch

from groupmesh.models.experts import routing_hashes
from groupmesh.v1 import types_pb2 as pb
from tests.support.builders import trajectory
from tests.support.gradients import make_learner
from tests.support.models import plain_model
from tests.support.schedulers import Driver


def test_a_hash_tells_sets_of_experts_apart_in_any_order():
    sets = torch.tensor(list(itertools.combinations(range(16), 3)))
    hashes = routing_hashes([sets], positions := torch.arange(len(sets)))
    assert hashes.min() > 0 and len(hashes.unique()) == len(sets)
    assert routing_hashes([sets.flip(1)], positions).equal(hashes)


def sampled_group(folder, policy=None):
    driver, group = Driver(folder), pb.Group()
    results = [driver.submit([5, 6, 7], 30, seed, 0.3, policy=policy) for seed in range(4)]
    driver.advance()
    for reward, (result,) in enumerate(results):
        group.trajectories.append(trajectory([5, 6, 7], result.token_ids, reward=reward))
        sampled = group.trajectories[-1].sequences[0].segments[1].sampled
        sampled.routing_hashes.extend(result.routing_hashes)
    return group


@pytest.mark.parametrize("recomputes", [False, True])
def test_routers_agree_only_if_the_weights_do(tiny, tmp_path, recomputes):
    folder = tiny("qwen3_moe")
    learner = make_learner(folder, trainer__gradient_checkpointing=recomputes)
    policy = learner.publish(tmp_path / "a", pb.PolicyVersion())
    assert learner.learn([sampled_group(folder, policy)])["routing_mismatch"] == 0
    assert 0.05 < learner.learn([sampled_group(folder)])["routing_mismatch"] < 1


def test_the_load_is_that_of_transformers_routers(tiny):
    group = pb.Group(trajectories=[trajectory([5, 6], [7, 8, 9], reward=r) for r in (0, 1)])
    metrics = make_learner(tiny("gpt_oss"), trainer__lora=None).learn([group])
    output = plain_model(tiny("gpt_oss"))(torch.tensor([[5, 6, 7, 8]]), output_router_logits=True)
    load = torch.stack(
        [x.topk(4).indices.flatten().bincount(minlength=6) for x in output.router_logits]
    )
    assert metrics["expert_max_load"] == pytest.approx(float(load.amax(1).float().mean()) * 6 / 16)
    assert metrics["experts_unused"] == pytest.approx(float((load == 0).float().mean()))
    assert "routing_mismatch" not in metrics
