import pytest

from groupmesh.errors import GroupmeshError
from groupmesh.v1.types_pb2 import DiscardedDraw, Group
from groupmesh_trainer.loop.accounting import FailureWatch, batch_metrics, ledger_line
from tests.support.builders import make_config, trajectory
from tests.support.gradients import samples_of

CONFIG = make_config(rollout__group_size=3, algorithm__norm_by_std=False)


def group(*rewards, slot=0, step=0):
    return Group(
        slot=slot, trajectories=[trajectory([5], [6], reward=r, step=step) for r in rewards]
    )


def test_the_length_penalty_counts_sampled_tokens_only():
    config = make_config(algorithm__overlong_share=0.5, algorithm__norm_by_std=False)
    long = trajectory([5], [6] * 9, reward=1)
    with_tool_output = trajectory([5], [6], [7] * 50, [6], reward=1)
    groups = [Group(trajectories=[long, with_tool_output])]
    assert [[*s.advantages] for s in samples_of(groups, config)] == [[-0.25] * 9, [0.25] * 2]
    metrics = batch_metrics(groups, 1, config)
    assert (metrics["reward_mean"], metrics["length_penalty"]) == (1, -0.25)


def test_every_kind_of_group_is_recorded():
    groups = [group(1, 0, "slow", step=3), group(0.2, 0.2, 0.2, step=4), Group(error="no")]
    groups[1].discarded.append(DiscardedDraw(prompt_id="p", sampled_tokens=10))
    lines = [ledger_line(g, 5, CONFIG) for g in groups]
    assert [(line["status"], line.get("error"), line.get("discarded")) for line in lines] == [
        ("trained", "slow", None),
        ("no_signal", None, ["p"]),
        ("failed", "no", None),
    ]
    expected = {
        "reward_mean": pytest.approx(0.32),
        "sampled_tokens": 16,
        "groups_without_signal": 1,
        "groups_failed": 1,
        "groups_redrawn": 1,
        "episodes_failed": 4,
        "staleness_mean": 0.5,
        "staleness_max": 1,
    }
    metrics = batch_metrics(groups, 5, CONFIG)
    assert {key: metrics[key] for key in expected} == expected


def test_a_run_stops_with_the_commonest_reason_when_most_episodes_fail():
    watch = FailureWatch(CONFIG)
    watch.check([group("a", "b", "b")] * 4)
    with pytest.raises(GroupmeshError, match=r"24 of the last 24 .* Most often: b"):
        watch.check([group("a", "b", "b")] * 4)


def test_a_steady_minority_of_failures_does_not_stop_it():
    watch = FailureWatch(CONFIG)
    for _ in range(50):
        watch.check([Group(error="no"), *[group(0, 1, 1)] * 3])
    with pytest.raises(GroupmeshError):
        watch.check([Group(error="no")] * 16)
