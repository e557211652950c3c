import pytest
import torch

from groupmesh.models.native import avx
from groupmesh.v1.types_pb2 import Group
from groupmesh_trainer.model import attention
from groupmesh_trainer.model.packing import Pack
from tests.support.builders import trajectory
from tests.support.gradients import (
    CPU,
    assert_same,
    make_learner,
    samples_of,
)
from tests.support.models import EOS, plain_log_probs, plain_model


def test_a_pack_holds_each_prompt_once_and_no_padding():
    group = Group(
        trajectories=[trajectory([5, 6], t, reward=0) for t in ([7, 8, 9], [4], [3, EOS])]
    )
    pack = Pack([e.branches[0] for e in samples_of([group])], CPU, {}, 1)
    assert pack.tokens == [5, 6, 7, 8, 3]
    assert pack.position_ids.tolist() == [[0, 1, 2, 3, 2]]
    assert pack.predictors.tolist() == [1, 2, 3, 1, 1, 4]


def test_very_unequal_lengths_attend_in_separate_blocks(tiny, monkeypatch):
    monkeypatch.setattr(avx, "suits", lambda tensor: False)  # That kernel pads nothing.
    answers = [[9] * 3, list(range(3, 230)), [7, 8], [4] * 5, list(range(50, 250))]
    group = Group(trajectories=[trajectory([5, 6], answer, reward=0) for answer in answers])
    samples = samples_of([group])
    assert (
        len(attention.similar_spans(Pack([e.branches[0] for e in samples], CPU, {}, 1)._spans)) > 2
    )
    actual = make_learner(tiny(), trainer__lora=None).policy.log_probs(samples)[0]
    model = plain_model(tiny())
    assert_same(actual, torch.cat([plain_log_probs(model, [5, 6], a) for a in answers]))


@pytest.mark.parametrize("bias", [0, 40])
def test_attention_in_bfloat16_is_close_however_large_the_scores(bias, monkeypatch):
    monkeypatch.setattr(avx, "suits", lambda tensor: False)  # That kernel computes in float32.
    torch.manual_seed(0)
    group = Group(trajectories=[trajectory([5, 6, 7], t, reward=0) for t in ([7, 8, 9], [4] * 9)])
    branches = [e.branches[0] for e in samples_of([group])]
    query, key, value = (torch.randn(13, heads, 8).bfloat16() for heads in (4, 2, 2))
    query[..., 0] = key[..., 0] = bias
    narrow, wide = (
        Pack(branches, CPU, {}, 1).attend(*(x.to(dtype) for x in (query, key, value)), 0.35)
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert_same(narrow, wide, tolerance=0.01)
