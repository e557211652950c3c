"""Trains under several layouts, as one of four ranks. `as_rank` saves what came of it."""

import os

import torch

from groupmesh.runs.checkpoints import latest_checkpoint
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.distributed.parts import whole
from groupmesh_trainer.distributed.ranks import Ranks
from tests.support.builders import random_groups
from tests.support.gradients import CASES, CPU, lead, make_learner, run_case

RANKS = 4
LAYOUTS = {
    "fsdp": {"shard": True},
    "hybrid": {"shard_size": 2},
    "tensor": {"tensor_parallel": 2},
    "hybrid tensor": {"tensor_parallel": 2, "shard_size": 2},
    "experts": {"expert_parallel": 2},
    "tensor experts": {"tensor_parallel": 2, "expert_parallel": 4},
    "hybrid experts": {"expert_parallel": 2, "shard_size": 2},
}
CASES_HERE = CASES | {"full ppo": CASES["ppo"] | {"trainer__lora": None}}


def keys_of(layout):
    trainer = LAYOUTS[layout] | {"processes": RANKS} if layout else {}
    return {f"trainer__{key}": value for key, value in trainer.items()}


def gradient(model, case, layout=None, ranks=None):
    recomputed = {"trainer__gradient_checkpointing": case == "extra terms"}
    keys = keys_of(layout) | recomputed | {"trainer__micro_batch_size": 2}
    return run_case(model, case, ranks, **keys)


def relay(model, case, folder, step, layout=None, ranks=None):
    """Goes on from the folder's checkpoint, trains one step and saves. Returns the weights."""
    keys = CASES_HERE[case] | keys_of(layout) | {"trainer__learning_rate": 0.003}
    if "algorithm" in keys:
        keys["algorithm"] = {"preset": "ppo", "critic": {"learning_rate": 0.003}}
    learner = make_learner(model, ranks, **keys, trainer__max_grad_norm=0.01)

    def work():
        if step > 1:
            learner.restore(latest_checkpoint(folder / "checkpoints"))
        learner.learn(random_groups(seed=step, first_slot=4 * step))
        (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        learner.save(folder / f"checkpoints/{step}-aa", PolicyVersion(step=step))
        return learner.publish(folder / f"weights/{step}", PolicyVersion(step=step))

    policy = lead(learner, work)
    learner.saver.wait()
    trained = [p for model, _ in learner.models for p in model.parameters.values()]
    return torch.cat([whole(p.detach()).flatten() for p in trained]), policy


def as_rank(jobs, folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = Ranks(CPU, rank, RANKS)
    ranks.join(torch.distributed.FileStore(str(folder / "meeting")))
    results = [globals()[name](*arguments, ranks) for name, *arguments in jobs]
    if not rank:
        torch.save(results, folder / "results.pt")
    torch.distributed.destroy_process_group()


def on_ranks(jobs, folder):
    """Runs each job, a function's name here with its arguments, on four processes."""
    folder.mkdir()
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "peft"])
    started = [context.Process(target=as_rank, args=(jobs, folder, n)) for n in range(RANKS)]
    for process in started:
        process.start()
    try:
        while (codes := {process.exitcode for process in started}) != {0}:
            assert codes <= {0, None}, codes
            next(filter(lambda p: p.exitcode is None, started), started[0]).join(0.2)
    finally:
        for process in started:
            process.kill()
    return torch.load(folder / "results.pt", weights_only=False)
