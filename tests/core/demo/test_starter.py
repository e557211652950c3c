import runpy

from groupmesh.config import load_config
from groupmesh.data.rows import read_rows
from tests.support.commands import groupmesh


def test_the_starting_folder_has_held_out_rows_that_its_reward_can_score(tmp_path):
    folder = tmp_path / "my tâsk" / "new"
    assert groupmesh("init", folder).stdout == f"{folder}/config.yaml\n"
    config = load_config(folder / "config.yaml")
    train, test = (
        {row["messages"][0]["content"]: row["ground_truth"] for _, row in read_rows(f, config.data)}
        for f in (config.data.train, config.data.eval)
    )
    assert (len(train), len(test)) == (96, 32) and train.keys().isdisjoint(test)
    score = runpy.run_path(folder / "reward.py")["compute_score"]
    for question, answer in test.items():
        scores = [score("", text, answer) for text in (f"{question} {answer}.", f"{answer}1", "")]
        assert scores == [1, 0, 0]


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "test.csv").write_text("mine")
    assert "test.csv exists already" in groupmesh("init", tmp_path, code=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert "Not a directory" in groupmesh("init", tmp_path / "test.csv/a", code=2).stderr
