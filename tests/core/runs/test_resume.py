"""What a resume may change, and how the run records it."""

import itertools
import shutil

import pytest

from groupmesh.config import load_config
from groupmesh.errors import UserError
from groupmesh.runs.changes import last_change, record_changes
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.staging import StagedRun
from groupmesh.v1.types_pb2 import Group
from groupmesh.v1.work_pb2 import STAGE_SAMPLE, Lease
from groupmesh_services.coordinator.plan import RunPlan
from tests.support.builders import write_lines
from tests.support.commands import Project

SCRATCH = itertools.count()


def resume(project, step, *overrides):
    staged = StagedRun(load_config(project.config, overrides), project.folder / str(next(SCRATCH)))
    change = staged.settle(project.run, step)
    staged.install()
    return change


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project", "/model", trainer__steps=20, tools="calculator")
    assert resume(project, 0) == {}
    return project


@pytest.mark.parametrize(
    "override",
    [
        "trainer.learning_rate=0.5",
        "trainer.schedule=cosine",
        "rollout.response_length=40",
        "rollout.turn_length=5",
        "rollout.temperature=1.5",
        "rollout.group_size=3",
        "rollout.max_staleness=1",
        "algorithm.kl_coef=0.1",
        "algorithm.entropy_coef=0.1",
        "algorithm.ppo_epochs=2",
        "tool_calls.timeout=99.0",
        "dtype=bfloat16",
    ],
)
def test_a_setting_can_change_and_is_recorded(project, override):
    key, value = override.split("=")
    assert str(resume(project, 4, override)[key]["to"]) == value
    record_changes(RunDirectory(project.run), 4)
    assert [(line["step"], key in line["changed"]) for line in project.lines("changes")] == [
        (4, True)
    ]
    assert resume(project, 6, override) == {}


def test_an_edited_reward_is_a_change_and_a_moved_project_is_none(project, tmp_path):
    moved = Project(tmp_path / "moved", "unused")
    shutil.copytree(project.folder, moved.folder, dirs_exist_ok=True)
    assert resume(moved, 4, "scoring.timeout=99", "eval.every=2") == {}
    (moved.folder / "reward.py").write_text("compute_score = len")
    assert list(resume(moved, 4)) == ["code.reward.py"]


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("seed=1", "in a new run: start_from={run}@4 output_dir={run}-2"),
        ("rollout.prompts_per_step=2", "in a new run: start_from={run}@4 output_dir={run}-2"),
        ("trainer.lora=null", "in a new run: start_from={run}@4 output_dir={run}-2"),
        ("trainer.lora.rank=32", "in a new run: start_from={run}@4 output_dir={run}-2"),
        ("trainer.lora.rank=2", "`groupmesh export {run}@4 DIR`"),
        ("model=/other", "fit the new model: start_from={run}@4 output_dir={run}-2"),
    ],
)
def test_what_cannot_change_is_refused_with_the_line_that_would_do_it(project, override, advice):
    before = (project.run / "run.json").read_bytes()
    with pytest.raises(UserError) as refused:
        resume(project, 4, override, "trainer.learning_rate=1")
    assert advice.format(run=project.run) in str(refused.value)
    assert "learning_rate" not in str(refused.value)
    assert (project.run / "run.json").read_bytes() == before


def test_a_change_moves_back_with_a_rollback_and_doctor_looks_only_past_it(project):
    directory = RunDirectory(project.run)
    for step, rate in ((2, 1), (8, 2)):
        resume(project, step, f"trainer.learning_rate={rate}")
        assert last_change(directory) is None
        record_changes(directory, step)
    assert last_change(directory) == 8
    for step in (6, 9):
        record_changes(directory, step)
        assert [line["step"] for line in project.lines("changes")] == [2, 6]


def test_new_rows_begin_an_epoch_at_the_checkpoint(project):
    rows = [{"id": f"new {n}", "prompt": "?"} for n in range(7)]
    other = f"data.train={write_lines(project.folder / 'other.jsonl', rows)}"
    assert list(resume(project, 3, other)) == ["data.train"]
    resume(project, 4, other, "trainer.learning_rate=1")
    plan = RunPlan.load(RunDirectory(project.run))
    groups = (plan.group_for(Lease(stage=STAGE_SAMPLE, slot=n), Group()) for n in range(12, 19))
    assert sorted(group.prompt.id for group in groups) == [row["id"] for row in rows]
