import json
import multiprocessing
import pickle
from pathlib import Path

import pytest
import torch

from groupmesh.v1.types_pb2 import Group
from groupmesh_trainer.data.batching import by_rank
from groupmesh_trainer.model import log_probs
from tests.support.builders import random_groups, trajectory
from tests.support.gradients import (
    CASES,
    as_rank,
    assert_same,
    make_learner,
    make_seeded_model,
    run_case,
    samples_of,
    seeded_run,
)
from tests.support.models import EOS, plain_log_probs, plain_model


def assert_same_update(actual, expected):
    assert_same(actual[0], expected[0])
    assert actual[1] == pytest.approx(expected[1], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_does_not_depend_on_micro_batching(tiny, case):
    whole = run_case(tiny(), case)
    for key, value in (("size", 1), ("size", 5), ("tokens", 25)):
        assert_same_update(run_case(tiny(), case, **{f"trainer__micro_batch_{key}": value}), whole)


@pytest.fixture(scope="module")
def seeded_model(tmp_path_factory):
    return make_seeded_model(tmp_path_factory.mktemp("seeded"))


def assert_as_recorded(result, weights, sharded=False):
    """`recorded.json` holds what `seeded_run` returned on one rank. Only a change that is meant to
    alter the arithmetic may record it anew."""
    expected = json.loads(Path(__file__).with_name("recorded.json").read_text())[weights]
    for actual, recorded in zip(result["steps"], expected["steps"], strict=True):
        if sharded:  # It is measured on rank 0's own rows.
            recorded["update_rms"] = actual["update_rms"]
        assert {key: actual[key] for key in recorded} == pytest.approx(recorded, rel=1e-4, abs=1e-6)
    assert_same(torch.tensor(result["moved"]), torch.tensor(expected["moved"]), tolerance=1e-3)


@pytest.mark.parametrize("weights", ["lora", "all weights"])
def test_a_seeded_run_gives_the_recorded_metrics_and_weights(seeded_model, weights):
    assert_as_recorded(seeded_run(seeded_model, weights), weights)


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_get_only_their_own_samples_and_change_no_result(tiny, seeded_model, tmp_path, count):
    processes = multiprocessing.get_context("forkserver")  # It imports torch once for all ranks.
    processes.set_forkserver_preload([as_rank.__module__])
    ranks = [
        processes.Process(target=as_rank, args=(tiny(), seeded_model, tmp_path, rank, count))
        for rank in range(count)
    ]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(200)
        assert [rank.exitcode for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    first, *others = (torch.load(tmp_path / f"{rank}.pt") for rank in range(count))
    for (case, sharded), (_, metrics) in first["cases"].items():
        last_ranks_gradient, _ = others[-1]["cases"][case, sharded]
        assert_same_update((last_ranks_gradient, metrics), run_case(tiny(), case))
    for (weights, sharded), result in first["seeded"].items():
        assert_as_recorded(result, weights, sharded)

    shares = by_rank(samples_of(random_groups()), count)
    for share, results in zip(shares[1:], others, strict=True):
        assert 0 < len(share) < 8 and not any(b"Group" in sent for sent in results["received"])
        calls = dict(map(pickle.loads, results["received"][:-1]))
        assert [*calls][:4] == ["_is_finite", "_forward", "_forward_backward", "_optim_step"]
        for verb in ("_forward", "_forward_backward"):
            assert [s.branches for s in calls[verb][0]] == [s.branches for s in share]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_5_moe_text"])
def test_recomputing_activations_and_logits_changes_nothing(tiny, architecture, monkeypatch):
    plain = run_case(tiny(architecture), "extra terms")
    monkeypatch.setattr(log_probs, "KEPT_LOGITS", 0)
    recomputed = run_case(tiny(architecture), "extra terms", trainer__gradient_checkpointing=True)
    assert_same_update(recomputed, plain)


def test_context_tokens_are_in_no_loss_penalty_or_denominator(tiny):
    learner = make_learner(tiny(), algorithm__kl_coef=1, algorithm__kl="k1")
    turns = [5, 6], [7, 8], [20, 21, 22], [EOS], [30]
    groups = [Group(trajectories=[trajectory(*turns, reward=1)] * 2)]
    with torch.no_grad():
        ours = learner.policy.log_probs(samples_of(groups)[:1])[0]
        base = plain_log_probs(plain_model(tiny()), [5, 6], [7, 8, 20, 21, 22, EOS])[[0, 1, 5]]
    metrics = learner.learn(groups)
    assert metrics["trained_tokens"] == 6
    assert metrics["kl_loss"] == pytest.approx(float((ours - base).mean()), abs=1e-5)
    assert metrics["loss"] == metrics["kl_loss"] != 0


def test_a_trajectory_with_two_sequences_counts_once(tiny):
    split = trajectory([5], [6, 7], reward=1)
    split.sequences.extend(trajectory([8], [9]).sequences)
    group = Group(trajectories=[split, trajectory([5], [4], reward=0)])
    learner = make_learner(
        tiny(), algorithm__aggregation="seq-mean-token-sum", algorithm__norm_by_std=False
    )
    assert learner.learn([group])["loss"] == pytest.approx((-0.5 * 3 + 0.5) / 2)


def test_later_epochs_measure_the_ratio_against_the_first_weights(tiny):
    learner = make_learner(tiny(), algorithm__ppo_epochs=3, trainer__learning_rate=0.01)
    metrics = learner.learn(random_groups())
    assert metrics["pg_clipfrac"] > 0 and metrics["ppo_kl"] != 0


def test_stale_samples_take_the_ratio_against_the_sampler(tiny):
    assert make_learner(tiny()).learn(random_groups())["ppo_kl"] == 0
    assert make_learner(tiny(), rollout__max_staleness=1).learn(random_groups())["ppo_kl"] != 0


def test_a_step_without_signal_still_measures_the_gap(tiny):
    metrics = make_learner(tiny()).learn(random_groups(count=1))
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0) and metrics["logprob_gap"] > 0
