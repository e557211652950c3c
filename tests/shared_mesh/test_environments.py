"""Generated rows, weights, a curriculum and an environment, on a shared mesh and locally."""

import pytest

from tests.shared_mesh.test_second_run import finish
from tests.support.builders import read_lines
from tests.support.commands import Project

GAME = """
class Letters:
    def reset(self, seed, pays):
        self.pays, self.moves = pays, 0
        return f"Game {seed}"

    def step(self, action):
        self.moves += 1
        return "More", self.pays * sum(map(str.islower, action)), self.moves == 2
"""


@pytest.mark.long
def test_a_curriculum_over_an_environments_levels_works_on_a_mesh_and_locally(mesh, tmp_path):
    seeds = {"generator": "seeds", "size": 40, "levels": [{"pays": 0}, {"pays": 1}], "weight": 2}
    project = Project(
        tmp_path,
        mesh.model,
        environment="game.py:Letters",
        data={"train": seeds, "curriculum": True},
        reward="agent",
        rollout={"turn_length": 12, "response_length": 60},
        trainer__steps=8,
        trainer__learning_rate=0,
    )
    (tmp_path / "game.py").write_text(GAME)
    root = finish(client := mesh.client("red"), project.config, [], "letters")
    ledger, steps = (read_lines(root / f"{name}.jsonl") for name in ("ledger", "metrics"))
    client.delete("letters")
    assert [line["data_source"] for line in ledger[8:]].count("seeds-2") >= 19
    last = steps[-1]
    assert last["source/seeds-2/reward_mean"] > 0 and last["source/seeds-2/logprob_gap"] < 1e-3
    assert steps[0]["source/seeds-1/groups"] == steps[0]["source/seeds-1/groups_without_signal"]
    project.train()
    project.assert_accounted(8)
    assert [line["data_source"] for line in project.lines("ledger")[8:]].count("seeds-2") >= 19
