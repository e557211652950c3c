import shutil

import pytest

from groupmesh.errors import GroupmeshError, UserError
from groupmesh.runs.checkpoints import latest_checkpoint
from groupmesh.runs.transfer import copy_run, readable_files
from tests.support.builders import ROOT


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/promises/format-1/run", tmp_path / "run")


def contents(root):
    return {
        str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


def from_folder(root):
    """As ReadRunFile does, it sends nothing of a file that has gone."""
    return lambda path, file: file.write(contents(root).get(path, b""))


@pytest.mark.parametrize("exists", [False, True])
def test_a_copy_has_every_stored_file_and_no_secret_or_link(run, tmp_path, exists):
    stored = {path: data for path, data in contents(run).items() if not path.startswith("weights/")}
    (run / "mesh.json").write_text("a token")
    (run / "media" / ("0" * 64)).symlink_to(run / "mesh.json")
    (run / "checkpoints/9-ab").symlink_to(latest_checkpoint(run / "checkpoints").folder)
    if exists:
        (tmp_path / "copy").mkdir()
    copy_run(dict(readable_files(run)), from_folder(run), tmp_path / "copy")
    assert contents(tmp_path / "copy") == stored
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "run"]


def test_checkpoints_that_are_pruned_meanwhile_or_not_yet_committed_are_left_out(run, tmp_path):
    whole = latest_checkpoint(run / "checkpoints").folder
    pruned, begun = (shutil.copytree(whole, whole.with_name(n)) for n in ("7-ab", "8-ab"))
    (begun / "manifest.json").unlink()
    sizes = dict(readable_files(run))
    (pruned / "optimizer-0.safetensors").unlink()
    copy_run(sizes, from_folder(run), tmp_path / "copy")
    names = {path.name for path in (tmp_path / "copy/checkpoints").iterdir()}
    assert whole.name in names and not names & {"7-ab", "8-ab"}


def test_a_copy_that_fails_leaves_nothing_and_overwrites_nothing(run, tmp_path):
    def broken(path, file):
        raise GroupmeshError("no answer")

    before, sizes = contents(tmp_path), dict(readable_files(run))
    with pytest.raises(GroupmeshError, match="no answer"):
        copy_run(sizes, broken, tmp_path / "copy")
    with pytest.raises(GroupmeshError, match="no file of a run"):
        copy_run({"../../run/run.json": 1}, from_folder(run), tmp_path / "copy")
    for taken in (run, run / "run.json"):
        with pytest.raises(UserError, match="not an empty folder"):
            copy_run(sizes, from_folder(run), taken)
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [run]
