import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from groupmesh.config.algorithm import ADVANTAGE_OPTIONS
from groupmesh_trainer.algorithms import advantages
from groupmesh_trainer.algorithms.estimators import ESTIMATORS
from groupmesh_trainer.algorithms.registry import options_of

BUILT_IN = list(ADVANTAGE_OPTIONS)


def estimate(name, scores, groups, lengths=None, dtype=torch.float64, **options):
    lengths = torch.tensor(lengths or [1] * len(scores))
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    rewards = torch.zeros(mask.shape, dtype=dtype)
    rewards[:, -1] = torch.tensor(scores, dtype=dtype)  # Often masked, and it still counts.
    result = advantages(name, rewards, mask, groups, **options)
    assert result.dtype == dtype and not result[~mask].any()
    return result[:, 0].tolist()


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("grpo", {}, [1.0, -1.0, 0.0]),
        ("grpo", {"std": "population"}, [1.5**0.5, -(1.5**0.5), 0.0]),
        ("grpo", {"norm_by_std": False}, [3.0, -3.0, 0.0]),
        ("grpo_passk", {}, [1.0, 0.0, 0.0]),
        ("rloo", {}, [4.5, -4.5, 0.0]),
        ("opo", {}, [3.75, -2.25, 0.75]),
        ("reinforce_plus_plus_baseline", {}, [x / 8.25**0.5 for x in (3.75, -2.25, 0.75)]),
    ],
)
def test_values_worked_out_on_paper(name, options, expected):
    result = estimate(name, [7, 1, 4], "ggg", lengths=[1, 2, 1], **options)
    assert result == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_constant_group_gives_exactly_zero(name, dtype):
    assert estimate(name, [0.2] * 7, [0] * 7, [1, 2, 3, 4, 5, 6, 7], dtype) == [0.0] * 7


def test_a_group_of_one_keeps_its_score():
    for name in ("grpo", "rloo", "opo"):
        assert estimate(name, [3, 1, 1], [0, 1, 1]) == pytest.approx([3, 0, 0], abs=1e-5)
    with pytest.raises(ValueError, match="at least two"):
        estimate("grpo_passk", [3, 1, 1], [0, 1, 1])


def test_a_tie_for_best_has_no_margin():
    assert estimate("grpo_passk", [2, 2, 0], [0, 0, 0]) == [0, 0, 0]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["a", "1", 1]), st.integers(-9, 9)), min_size=1))
def test_groups_go_by_id_in_any_order(rows):
    groups, scores = map(list, zip(*rows, strict=True))
    for (group, score), value in zip(rows, estimate("grpo", scores, groups), strict=True):
        peers = [s for g, s in rows if g == group]
        mean, std = (statistics.mean(peers), statistics.stdev(peers)) if peers[1:] else (0, 1)
        assert value == pytest.approx((score - mean) / (std + 1e-6), abs=1e-9)


def test_unknown_names_and_options_list_the_known_ones():
    with pytest.raises(ValueError, match=r"Did you mean 'grpo'.*rloo"):
        estimate("gpro", [1, 2], [0, 0])
    with pytest.raises(ValueError, match="no option 'norm_by_std'"):
        estimate("rloo", [1, 2], [0, 0], norm_by_std=True)


def test_the_config_knows_each_estimators_options():
    assert {name: tuple(options_of(ESTIMATORS[name])) for name in BUILT_IN} == ADVANTAGE_OPTIONS
