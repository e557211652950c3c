import random

import pytest

from tests.chaos.faults import run_schedule

SCHEDULE = [
    ("kill", "engine"),
    ("pause", "agent_loop"),
    ("kill", "redis"),
    ("freeze", "coordinator"),
    ("kill_while_saving", "rank"),
    ("wipe", "redis"),
]


@pytest.mark.runs
def test_every_slot_is_trained_once_whatever_crashes(tiny, tmp_path):
    recoveries, steps = run_schedule(tmp_path, tiny(), random.Random(0), SCHEDULE, resume=False)
    assert len(recoveries) == len(SCHEDULE) and steps > 3 * len(SCHEDULE)
    assert "the engine-" in (tmp_path / "stderr.txt").read_text()
