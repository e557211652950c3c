"""Nodes join and leave in mid-run, and the weights come out the same."""

import asyncio
import time

import pytest
import torch

from groupmesh.config import load_config
from groupmesh.local.mesh import Mesh
from groupmesh.local.progress import TrainingProgress
from groupmesh.local.train import follow_run
from groupmesh.models.weights import read_weights
from groupmesh.runs.checkpoints import latest_checkpoint
from groupmesh.runs.copying import copy_rows
from groupmesh.runs.directory import RunDescription, RunDirectory
from groupmesh.runs.records import read_record
from groupmesh.v1.runs_pb2 import RUN_STATE_SUCCEEDED
from tests.support.commands import Project

# Scores only the steps that the test has allowed so far.
GATED = """
import pathlib, time
def compute_score(completions, trainer_state, **unused):
    while not pathlib.Path(__file__).with_name(f"allow-{trainer_state.global_step // 3}").exists():
        time.sleep(0.02)
    return [sum(c.islower() for c in text) / 12 for text in completions]
"""


async def one_two_one(mesh, directory, config, folder, note):
    async def until(condition):
        while not condition():
            await asyncio.sleep(0.05)

    def log_of(node):
        return (directory.logs / f"trainer-{node}.log").read_text()

    def trained():
        return len(list(read_record(directory.metrics)))

    following = asyncio.create_task(
        follow_run(mesh, directory, TrainingProgress(directory, config, 0))
    )
    mesh.start_trainer(config, 0)
    (folder / "allow-0").touch()
    await until(lambda: trained() == 3)
    mesh.start_trainer(config, 1)
    await until(lambda: " of 2" in log_of(1))
    (folder / "allow-1").touch()
    await until(lambda: trained() == 6)
    first = 0 if "rank 0 of 2" in log_of(0) else 1
    mesh.supervisor.stop([f"trainer-{first}"], grace_seconds=0)
    lost = time.monotonic()
    await until(lambda: trained() < 6)
    note("figures", f"training went on {time.monotonic() - lost:.1f} s after the first node's loss")
    (folder / "allow-2").touch()
    return await following


@pytest.mark.long
@pytest.mark.parametrize(
    ("lora", "shard"),
    [
        pytest.param(None, True, id="all weights, sharded"),
        pytest.param({}, True, id="lora, sharded"),
        pytest.param(None, False, id="all weights"),
        pytest.param({}, False, id="lora"),
    ],
)
def test_from_one_node_to_two_to_one(tiny, tmp_path, lora, shard, record_property):
    settings = {"steps": 8, "lora": lora, "checkpoint_every": 4, "learning_rate": 1e-4}
    project = Project(tmp_path, tiny(), trainer=settings, scoring__timeout=250)
    (tmp_path / "reward.py").write_text(GATED)
    config = load_config(project.config, ["trainer.max_nodes=2", f"trainer.shard={shard}"])
    directory = RunDirectory(project.run)
    directory.dataset.mkdir(parents=True)
    directory.write(
        RunDescription(config, copy_rows(config.data.train, config, directory.train_rows))
    )
    with Mesh(tmp_path, directory.logs, queues=True) as mesh:
        mesh.start_coordinator(directory.redis)
        for start in (mesh.start_reward, mesh.start_agents, mesh.start_engines):
            start(config)
        run = mesh.supervisor.watch(one_two_one(mesh, directory, config, tmp_path, record_property))
    assert run.state == RUN_STATE_SUCCEEDED, run.error
    project.assert_accounted(8)
    assert [line["ranks"] for line in project.lines("metrics")] == [1, 1, 1, 2, 1, 1, 1, 1]

    project.train("output_dir=plain")
    elastic, plain = (
        read_weights(latest_checkpoint(tmp_path / name / "checkpoints").policy)
        for name in ("run", "plain")
    )
    assert all(line["grad_norm"] > 0 for line in project.lines("metrics"))
    torch.testing.assert_close(elastic, plain, atol=1e-5, rtol=0)
