from collections import Counter

import pytest

from groupmesh.data.snapshot import IndexedSnapshot
from groupmesh.runs.directory import RunDescription
from groupmesh_trainer.loop.curriculum import Curriculum
from tests.support.builders import make_config, write_lines


def play(folder, rows, has_signal, steps, staleness=0):
    """Returns the ledger, and what makes a curriculum that resumes at a step."""
    config = make_config(data__curriculum=True, rollout__max_staleness=staleness)
    run, ledger = RunDescription(config, "digest"), []
    snapshot = IndexedSnapshot(write_lines(folder / "rows", rows))

    def resumed(step):
        return Curriculum(run, snapshot, [line for line in ledger if line["step"] <= step], step)

    curriculum, chosen = resumed(0), []
    for step in range(1, steps + 1):
        chosen.append(dict(curriculum.chosen))
        for slot in range(4 * step - 4, 4 * step):
            row = rows[curriculum.chosen[slot]]
            status = "trained" if has_signal(row, step) else "no_signal"
            ledger.append(
                row | {"slot": slot, "step": step, "prompt_id": row["id"], "status": status}
            )
        curriculum.advance(step, ledger[-4:])
    return ledger, chosen, resumed


LEVELS = [{"id": str(n), "data_source": "abc"[n % 3]} for n in range(3000)]


def test_slots_move_to_the_next_level_when_one_is_solved(tmp_path):
    ledger, _, _ = play(
        tmp_path, LEVELS, lambda row, step: row["data_source"] == "ab"[step > 40], 80
    )
    early, late = (
        Counter(line["data_source"] for line in x) for x in (ledger[40:160], ledger[200:])
    )
    assert early["a"] > 95 and late["b"] > 95 and late["c"]


def test_rows_of_one_source_are_told_apart_once_they_have_been_seen(tmp_path):
    rows = [{"id": str(n)} for n in range(30)]
    ledger, _, _ = play(tmp_path, rows, lambda row, _: int(row["id"]) % 3 == 0, 60)
    assert sum(line["status"] == "trained" for line in ledger[-100:]) > 70


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_resume_at_any_step_chooses_what_the_first_attempt_did(tmp_path, staleness):
    _, chosen, resumed = play(
        tmp_path, LEVELS, lambda row, _: row["data_source"] == "b", 12, staleness
    )
    for step, open_slots in enumerate(chosen):
        assert list(open_slots) == list(range(4 * step, 4 * (step + 1 + staleness)))
        assert resumed(step).chosen == open_slots
