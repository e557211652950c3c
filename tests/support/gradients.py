"""Gradients of one update under many settings. `as_rank` saves them to a file."""

import math
import os
import random
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch.distributed import distributed_c10d as c10d

from groupmesh_trainer.algorithms.aggregation import MODES
from groupmesh_trainer.data.advantages import with_advantages
from groupmesh_trainer.data.from_groups import to_samples
from groupmesh_trainer.distributed.parts import local_part, place_of, whole
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.loop.learner import Learner
from tests.support.builders import make_config, random_groups
from tests.support.models import make_model

CPU = torch.device("cpu")
CASES = {
    **{mode: {"algorithm__aggregation": mode} for mode in MODES},
    "gspo": {"algorithm__loss": "gspo"},
    "extra terms": {"algorithm__kl_coef": 0.5, "algorithm__entropy_coef": 0.1},
    "all weights": {"trainer__lora": None},
    "epochs": {
        "algorithm__ppo_epochs": 2,
        "algorithm__rollout_weights": {},
        "trainer__mini_batch_prompts": 2,
        "trainer__shuffle": True,
    },
    "empty shards": {},
    "ppo": {
        "algorithm": {"preset": "ppo", "kl_reward_coef": 0.1, "critic": {"learning_rate": 0}},
    },
    "score centering": {"algorithm__score_centering": {"top_logprobs": 2}},
}


def assert_same(actual, expected, tolerance=1e-5):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def make_learner(model, ranks=None, **dotted):
    """Its adapter has moved, as after some training. It does not clip or learn unless told to."""
    defaults = {"trainer__max_grad_norm": None, "trainer__learning_rate": 0}
    learner = Learner(make_config(model, **defaults | dotted), ranks or Ranks(CPU))
    for name, parameter in (
        item for model, _ in learner.models for item in model.parameters.items()
    ):
        if "lora_B" in name or (parameter.shape[0] == 1 and "lm_head" in name):
            values = 0.05 * torch.randn(parameter.shape)
            local_part(parameter.data).copy_(values[place_of(parameter)])
    return learner


def estimated(groups, config):
    return with_advantages(to_samples(groups, config), config)[0]


def samples_of(groups, config=None):
    return [sample for group in estimated(groups, config or make_config()) for sample in group]


def gradient_of(learner):
    tensors = [p for model, _ in learner.models for p in model.parameters.values()]
    # FSDP leaves none for what is not used, such as Gemma 3's vision encoder.
    gradients = (torch.zeros(p.shape) if p.grad is None else whole(p.grad) for p in tensors)
    return torch.cat([gradient.flatten() for gradient in gradients])


def lead(learner, work):
    """Returns what `work` returns on rank 0. The other ranks follow it, and return None."""
    if learner.ranks.rank:
        learner.ranks.follow(learner)
        return None
    result = work()
    learner.ranks.dismiss(True)
    return result


def run_case(model, case, ranks=None, **layout):
    learner = make_learner(model, ranks, **CASES[case], **layout)
    groups = random_groups(2, 2) if case == "empty shards" else random_groups()
    metrics = lead(learner, lambda: learner.learn(groups))
    return gradient_of(learner), metrics


def seeded(name, shape):
    """Returns values that no release of torch or transformers changes."""
    chance = random.Random(name)
    return torch.tensor([0.4 * chance.random() - 0.2 for _ in range(math.prod(shape))]).view(shape)


def make_seeded_model(folder):
    file = make_model(folder) / "model.safetensors"
    tensors = {name: seeded(name, x.shape) + (x.ndim == 1) for name, x in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
    return folder


def seeded_run(model, weights, ranks=None, **layout):
    """Returns three steps' metrics, and a projection of how far each tensor has moved."""
    settings = CASES["epochs"] | CASES["extra terms"] | CASES.get(weights, {}) | layout
    settings |= {"trainer__learning_rate": 0.003, "trainer__max_grad_norm": 1}
    learner = Learner(make_config(model, **settings), ranks or Ranks(CPU))
    parameters = learner.policy.parameters
    for name, parameter in parameters.items():
        if "lora" in name:
            local_part(parameter.data).copy_(seeded(name, parameter.shape)[place_of(parameter)])
    before = {name: whole(p.detach()).clone() for name, p in parameters.items()}
    batches = [random_groups(seed=n, first_slot=4 * n) for n in range(3)]
    steps = lead(learner, lambda: list(map(learner.learn, batches)))
    moved = [
        (whole(p.detach()) - before[n]) * seeded(n[::-1], p.shape) for n, p in parameters.items()
    ]
    return {"steps": steps, "moved": [float(x.sum()) for x in moved]}


def as_rank(model, seeded_model, folder, rank, count):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = Ranks(CPU, rank, count)
    ranks.join(torch.distributed.FileStore(str(folder / "meeting")))
    results = {"cases": {}, "seeded": {}}
    for shard in (False, True):
        layout = {"trainer__micro_batch_size": 2, "trainer__shard": shard}
        for case in CASES:
            results["cases"][case, shard] = run_case(model, case, ranks, **layout)
        for weights in ("lora", "all weights") if count == 2 else ():
            results["seeded"][weights, shard] = seeded_run(seeded_model, weights, ranks, **layout)
    with mock.patch.object(c10d, "_tensor_to_object", wraps=c10d._tensor_to_object) as decode:
        run_case(model, "extra terms", ranks)
    results["received"] = [
        call.args[0][: call.args[1]].numpy().tobytes() for call in decode.mock_calls
    ]
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
