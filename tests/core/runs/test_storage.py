import math

import pytest

from groupmesh.errors import UserError
from groupmesh.runs.checkpoints import commit_checkpoint, latest_checkpoint, prune_checkpoints
from groupmesh.runs.records import RecordFile, read_record


def checkpoint(parent, step, committed=True):
    folder = parent / f"{step}-ab"
    folder.mkdir()
    (folder / "state").write_text(str(step))
    if committed:
        commit_checkpoint(folder, step, {})
    return folder


def test_the_latest_checkpoint_is_the_highest_that_is_whole(tmp_path):
    checkpoint(tmp_path, 9), checkpoint(tmp_path, 10), checkpoint(tmp_path, 13, committed=False)
    (checkpoint(tmp_path, 11) / "state").write_text("12")
    (checkpoint(tmp_path, 12) / "manifest.json").write_text("{")
    assert latest_checkpoint(tmp_path).step == 10


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    (checkpoint(tmp_path, 1) / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="Upgrade"):
        latest_checkpoint(tmp_path)


def test_pruning_counts_only_committed_checkpoints(tmp_path):
    checkpoint(tmp_path, 1), checkpoint(tmp_path, 2), checkpoint(tmp_path, 3, committed=False)
    prune_checkpoints(checkpoint(tmp_path, 4), 4, keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2-ab", "4-ab"]


def test_the_best_steps_are_kept_besides_the_latest(tmp_path):
    checkpoint(tmp_path, 1), checkpoint(tmp_path, 2), checkpoint(tmp_path, 3)
    prune_checkpoints(checkpoint(tmp_path, 4), 4, keep=1, best=[2])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2-ab", "4-ab"]


@pytest.mark.parametrize("damage", [b'{"step": 2, "lo', b"\0\0\xff", b"[2]", b'{"step": "2"}'])
def test_damage_and_gaps_are_skipped_with_a_warning_that_names_the_file(tmp_path, caplog, damage):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'{"step": 1}\n' + damage + b'\n{"step": 3}\n{"step": 6}\n{"step": 7')
    for _ in range(2):
        assert [line["step"] for line in read_record(path)] == [1, 3, 6]
    assert caplog.messages == [
        f"{path}, line 2: is damaged, and is skipped",
        f"{path}, line 4: follows a gap, where step 4 to 5 is missing",
    ]
    RecordFile(path, 3).close()
    assert path.read_text() == '{"step": 1}\n{"step": 3}\n'


def test_a_rollback_drops_later_and_torn_lines_and_shuts_out_the_old_writer(tmp_path):
    path = tmp_path / "metrics.jsonl"
    old = RecordFile(path, 0)
    old.append({"step": 1, "loss": math.nan}, {"step": 2})
    with path.open("a") as file:
        file.write('{"step": 3, "lo')
    assert len(list(read_record(path))) == 2
    new = RecordFile(path, 1)
    old.append({"step": 3})
    new.append({"step": 2, "again": True})
    assert list(read_record(path)) == [{"step": 1, "loss": None}, {"step": 2, "again": True}]
