"""A user's mistake exits 2, names its place, and leaves nothing behind."""

import pytest

from tests.support.commands import Project, groupmesh

ROW = '{"prompt": "a", "answer": "1"}\n'


@pytest.mark.parametrize(
    ("files", "override", "message"),
    [
        ({}, "data.train=absent.jsonl", "absent.jsonl: no such file"),
        ({}, "trainer.step=1", "trainer.step: unknown key. Did you mean 'steps'?"),
        ({"train.jsonl": ROW + "{oops\n"}, "seed=0", "train.jsonl, line 2: not JSON"),
        ({"train.jsonl": ROW + '{"prompt": "b"}'}, "reward=math", "line 2: no answer"),
        ({}, "reward={name: math, data_source: odd}", "line 1: no term of `reward` covers"),
        (
            {"reward.py": "\nimport absent"},
            "seed=0",
            "No module named 'absent' (reward.py, line 2)",
        ),
        ({"reward.py": "import os; os._exit(3)"}, "seed=0", "while it was being imported"),
        ({}, "reward=reward.py:score", "has no function 'score'"),
        ({}, "seed=0", "is not a folder with a config.json"),
    ],
)
def test_mistakes_are_found_before_the_model_is_needed(tmp_path, files, override, message):
    project = Project(tmp_path, tmp_path / "no-model")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = project.train(override, code=2)
    assert message in result.stderr and "Traceback" not in result.stderr
    assert not result.stdout and not project.run.exists()


@pytest.mark.runs
def test_overlong_prompts_are_counted_and_never_dropped_in_silence(tiny, tmp_path):
    project = Project(tmp_path, tiny(), rollout__prompt_length=11)
    report = "2 of 12 prompts have more tokens than rollout.prompt_length allows (11)"
    refused = project.train(code=2).stderr
    assert report in refused and "train.jsonl, line 11 (12)" in refused
    skipped = groupmesh("eval", project.config, "data.overlong=skip", "eval.samples=3")
    assert report in skipped.stderr and '"step": 0, "prompts": 10' in skipped.stdout


def test_a_folder_of_other_files_is_not_overwritten(tiny, tmp_path):
    project = Project(tmp_path, tiny())
    project.run.mkdir()
    (project.run / "metrics.jsonl").write_text("mine")
    assert "would be overwritten" in project.train(code=2).stderr
    assert (project.run / "metrics.jsonl").read_text() == "mine"
    assert "no run.json" in groupmesh("export", project.run, tmp_path / "out", code=2).stderr
