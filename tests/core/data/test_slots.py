import random
from statistics import fmean

import pytest

from groupmesh.data.schedule import Schedule
from groupmesh.data.slots import Progress
from groupmesh.data.snapshot import IndexedSnapshot
from tests.support.builders import make_config, write_lines


def config_of(size, ahead, steps, **rollout):
    return make_config(
        rollout={"prompts_per_step": size, "max_staleness": ahead, **rollout}, trainer__steps=steps
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_finishing_trains_each_slot_once_within_its_bound(seed):
    chance = random.Random(seed)
    size, ahead, steps = chance.randint(1, 5), chance.randint(1, 3), chance.randint(1, 40)
    bound = ahead + chance.randint(0, 6)
    config = config_of(size, ahead, steps, take="first_done", max_straggler_staleness=bound)
    now, opened, ages = Progress(config, 0), {}, {}
    slow = set(chance.sample(range(size * steps), size * steps // 4))
    for step in range(steps):
        slots, due = now.candidates()
        assert len(slots) == min(ahead + 1, steps - step) * size
        opened = dict.fromkeys(slots, step) | opened
        assert now.oldest_weights <= min(opened[slot] for slot in slots)
        others = sorted(slots[due:], key=lambda slot: (slot in slow, chance.random()))
        taken = [*slots[:due], *others][:size]
        assert not ages.keys() & taken
        ages |= {slot: step - opened[slot] for slot in taken}
        now = now.after(taken)
    assert sorted(ages) == list(range(size * steps)) and not now.passed_over
    assert max(ages.values()) <= bound
    assert fmean(ages.values()) == pytest.approx(fmean(min(n, ahead) for n in range(steps)))


def test_a_run_that_goes_back_to_fixed_order_takes_what_it_passed_over_first():
    now = Progress(config_of(2, 0, 9), 3, [1, 4, 5])
    assert now.candidates() == ([1, 4], 2)
    assert now.after([1, 4]).candidates() == ([5, 9], 2)
    assert not now.after([1, 4]).after([5, 9]).passed_over


def test_new_rows_lose_none_of_their_first_epoch_to_slots_that_were_passed_over(tmp_path):
    rows = IndexedSnapshot(write_lines(tmp_path / "rows.jsonl", [{"id": n} for n in range(10)]))
    schedule = Schedule(rows, "digest", 0, 6, [1, 4, 5])
    assert sorted(map(schedule.position, [1, 4, 5, *range(9, 16)])) == list(range(10))
