from pathlib import Path

import pytest

from groupmesh.errors import UserError
from groupmesh.runs.checkpoints import branch_from_latest, commit_checkpoint
from groupmesh.runs.directory import RunDescription, RunDirectory
from groupmesh.runs.records import RecordFile
from groupmesh.runs.references import parse_reference, resolve_reference
from tests.support.builders import make_config


def save(directory, step, attempt="aa"):
    (folder := directory.checkpoints / f"{step}-{attempt}").mkdir(parents=True)
    (folder / "state").write_text(str(step))
    commit_checkpoint(folder, step, {})
    return folder


@pytest.fixture
def run(tmp_path):
    (directory := RunDirectory(tmp_path / "me@2")).root.mkdir()
    directory.write(RunDescription(make_config(), "digest"))
    branch_from_latest(directory.checkpoints, "aa")
    save(directory, 2), save(directory, 4)
    return directory


@pytest.mark.parametrize(
    ("text", "folder", "step"),
    [
        ("runs/a", "runs/a", None),
        ("runs/a@8", "runs/a", 8),
        ("runs/a/@0", "runs/a", 0),
        ("a@b@best", "a@b", "best"),
        ("me@home/a", "me@home/a", None),
        ("me@home", "me@home", None),
        ("@8", "@8", None),
    ],
)
def test_the_step_is_what_follows_the_last_at(text, folder, step):
    assert parse_reference(text) == (Path(folder), step)


def test_a_folder_whose_name_ends_like_a_step_is_a_run(run):
    assert resolve_reference(str(run.root)).step == 4
    assert resolve_reference(f"{run.root}@2").weights == run.checkpoints / "2-aa/weights"
    with pytest.raises(UserError, match="number or `best`, not '-1'"):
        resolve_reference(f"{run.root}@-1")


def test_step_0_is_what_the_run_began_with(run):
    base = resolve_reference(f"{run.root}@0")
    assert base.weights is None and not base.policy.uri
    run.start.mkdir()
    (run.start / "manifest.json").touch()
    assert resolve_reference(f"{run.root}@0").weights == run.start


def test_a_step_that_is_missing_damaged_or_rolled_back_is_refused_with_the_kept_ones(run):
    branch_from_latest(run.checkpoints, "bb")
    save(run, 5, "aa")
    (save(run, 6, "bb") / "state").write_text("torn")
    for step, kept in ((3, "0, 2, 4, 6"), (5, "0, 2, 4, 6"), (6, "0, 2, 4")):
        with pytest.raises(UserError, match=f"of step {step}. Its kept steps are: {kept}$"):
            resolve_reference(f"{run.root}@{step}")


def test_the_best_is_the_earliest_highest_of_the_current_curve(run):
    with pytest.raises(UserError, match=r"eval\.every"):
        resolve_reference(f"{run.root}@best")
    points = [(0, 0.9, "old"), (1, 0.1, "new"), (2, 0.5, "new"), (4, 0.5, "new")]
    lines = ({"step": s, "accuracy": a, "reward_mean": a, "curve": c} for s, a, c in points)
    RecordFile(run.evaluations, -1).append(*lines)
    assert resolve_reference(f"{run.root}@best").step == 2
