"""The other methods keep the promise too: each slot once, and no accepted group lost."""

import random

import pytest

from groupmesh.data.snapshot import IndexedSnapshot
from groupmesh.runs.directory import RunDirectory
from groupmesh_trainer.loop.curriculum import Curriculum
from tests.chaos.faults import run_schedule
from tests.support.builders import read_lines
from tests.support.models import make_model

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


@pytest.mark.parametrize("preset", ["sft", "distill", "ppo"])
def test_a_method_survives_kills(tiny, tmp_path, preset):
    method = {"algorithm__preset": preset}
    faults = [("kill", "agent_loop"), ("kill", "redis"), ("kill_while_saving", "rank")]
    if preset == "distill":
        teacher = make_model(tmp_path / "teacher", "qwen3")
        method["teacher"] = {"model": str(teacher), "add_reward": False}
        faults.append(("kill", "teacher"))
    recoveries, _ = run_schedule(tmp_path / "project", tiny(), random.Random(0), faults, **method)
    assert len(recoveries) == len(faults)


def test_a_curriculum_over_an_environment_survives_kills(tiny, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "game.py").write_text(
        "class Game:\n    def reset(self, pays):\n        self.pays = pays\n        return 'Go'\n"
        "    def step(self, action):\n        return '', self.pays * sum(action.encode()), True\n"
    )
    seeds = {"generator": "seeds", "levels": [{"pays": 0}, {"pays": 1}], "size": 500}
    method = {"environment": "game.py:Game", "rollout__agent": "environment", "reward": "agent"}
    method |= {"data": {"train": seeds, "curriculum": True}, "trainer__learning_rate": 0}
    faults = [("kill", "agent_loop"), ("kill", "redis"), ("kill_while_saving", "rank")]
    run_schedule(folder, tiny(), random.Random(0), [*faults, ("kill", "coordinator")], **method)
    directory = RunDirectory(folder / "run")
    ledger, rows = read_lines(directory.ledger), IndexedSnapshot(directory.train_rows)
    for line in ledger:
        earlier = (other for other in ledger if other["step"] < line["step"])
        chosen = Curriculum(directory.read(), rows, earlier, line["step"] - 1).chosen
        assert line["prompt_id"] == rows[chosen[line["slot"]]]["id"]
