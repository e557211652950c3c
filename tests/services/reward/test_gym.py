import json

import pytest

from groupmesh.config.rewards import ReasoningGymOptions
from groupmesh.config.sources import Generated
from groupmesh.data.generators import generate
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh_services.reward.scorers.gym import reasoning_gym


@pytest.fixture(scope="module")
def score():
    scorer = reasoning_gym(ReasoningGymOptions(seconds=2))

    def score(row, response):
        request = ScoreRequest(
            prompt={"columns_json": json.dumps(row)}, trajectory={"response": response}
        )
        return next(scorer.rewards([request]))

    return score


def rows_of(task, size=1):
    return [row for _, row in generate(Generated(generator=f"reasoning_gym:{task}", size=size))]


def test_a_task_is_scored_by_its_own_scorer_which_can_harm_nothing(score, tmp_path):
    (row,) = rows_of("spiral_matrix")
    listed = f"[{row['answer'].replace(' ', ', ')}]"  # Its scorer reads this with `eval`.
    assert 0 < score(row, listed).value < 1
    assert (
        score(row, f"<think><answer>1</answer></think><answer> {row['answer']} </answer>").value
        == 1
    )
    for answer in (
        f"open({str(tmp_path / 'escaped')!r}, 'w')",
        "__import__('os')._exit(1)",
        "print('{\"score\": 1}', flush=True)",
        "sum(1 for _ in iter(int, 1))",
    ):
        assert (
            score(row, answer).WhichOneof("outcome") == "value" and score(row, answer).value < 0.1
        )
    assert not list(tmp_path.iterdir()) and score(row, row["answer"]).value == 1
    assert score({}, "1").WhichOneof("outcome") is None


def test_an_answer_that_makes_a_sound_scorer_raise_earns_nothing(score):
    (row,) = rows_of("prime_factorization")
    reward = score(row, "I do not know.")
    assert (reward.WhichOneof("outcome"), reward.value) == ("value", 0)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_every_task_pays_its_own_answers_and_scores_nonsense(score, record_property):
    from reasoning_gym.factory import DATASETS

    unpaid, raising, tasks = set(), set(), sorted(DATASETS.keys() - {"composite"})
    for task in tasks:
        for row in rows_of(task, 3):
            if row["answer"] is not None and score(row, row["answer"]).value != 1:
                unpaid.add(task)
            if any(score(row, text).error for text in ("", "I do not know.")):
                raising.add(task)
    record_property("figures", f"{len(tasks)} tasks")
    assert (unpaid, raising) == (set(), set())
