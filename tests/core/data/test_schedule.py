import random
from collections import Counter
from fractions import Fraction

import pytest

from groupmesh.data.schedule import Schedule, row_for_slot, source_for_slot
from groupmesh.data.snapshot import IndexedSnapshot
from groupmesh.runs.copying import copy_rows
from tests.support.builders import make_config, write_lines


@pytest.mark.parametrize("seed", range(20))
def test_a_slots_source_is_the_one_whose_turn_comes_next(seed):
    chance = random.Random(seed)
    weights = [Fraction(chance.randint(1, 40), 10) for _ in range(chance.randint(1, 6))]
    turns = [0] * len(weights)
    for slot in range(150):
        due = min(range(len(weights)), key=lambda n: (turns[n] + Fraction(1, 2)) / weights[n])
        assert source_for_slot(weights, slot) == (due, turns[due])
        turns[due] += 1
    number, turn = source_for_slot(weights, 10**12)
    assert abs(turn - 10**12 * weights[number] / sum(weights)) < len(weights)


def scheduled(folder, *sources):
    for name, count in {"easy-0": 2, "easy-1": 4, "hard": 50}.items():
        write_lines(
            folder / f"{name}.jsonl", [{"prompt": f"{name} {n}", "answer": 1} for n in range(count)]
        )
    config = make_config(data={"train": list(sources)})
    digest = copy_rows(config.data.train, config, folder / "rows")
    rows = IndexedSnapshot(folder / "rows")
    return rows, digest, Schedule(rows, digest, 0, 7)


def test_a_weight_is_a_share_of_the_slots_and_each_source_has_its_own_epochs(tmp_path):
    easy = {"path": f"{tmp_path}/easy-*.jsonl", "weight": 3}
    rows, digest, schedule = scheduled(tmp_path, easy, f"{tmp_path}/hard.jsonl")
    drawn = [rows[schedule.position(slot)] for slot in range(7, 207)]
    assert Counter(row["data_source"] for row in drawn[:8]) == {"easy": 6, "hard": 2}
    assert Counter(Counter(row["id"] for row in drawn).values()) == {25: 6, 1: 50}
    redrawn = [rows[schedule.position(slot, draw=1)] for slot in range(7, 207)]
    assert [row["data_source"] for row in redrawn] == [row["data_source"] for row in drawn]
    assert scheduled(tmp_path, easy | {"weight": 2}, f"{tmp_path}/hard.jsonl")[1] != digest


def test_without_weights_rows_keep_their_order_and_get_no_source(tmp_path):
    rows, digest, schedule = scheduled(
        tmp_path, f"{tmp_path}/easy-0.jsonl", f"{tmp_path}/hard.jsonl"
    )
    assert [schedule.position(7 + n) for n in range(60)] == [
        row_for_slot(digest, 0, 52, n) for n in range(60)
    ]
    assert rows[0].keys().isdisjoint({"data_source", "share"})
