import random

import pytest
import torch
from transformers import AutoConfig

from groupmesh.config.schema import Lora
from groupmesh.errors import UserError
from groupmesh.memory import ask_torch
from groupmesh.memory.shape import shape_of
from tests.support.gradients import make_learner
from tests.support.models import FUSED


@pytest.mark.parametrize("seed", range(16))
def test_the_sizes_from_a_config_are_those_of_the_model(tmp_path, seed):
    chance, kind = random.Random(seed), FUSED[seed % 4]
    flags = {"llama": ("attention_bias", "mlp_bias"), "qwen3": ("attention_bias",)}.get(kind, ())
    AutoConfig.for_model(
        kind,
        **{name: chance.random() < 0.5 for name in (*flags, "tie_word_embeddings")},
        **{name: chance.randint(3, 9) for name in ("intermediate_size", "vocab_size")},
        **{"head_dim": 6} if chance.random() < 0.5 else {},
        hidden_size=8 * chance.randint(1, 3),
        num_hidden_layers=chance.randint(1, 3),
        num_attention_heads=4,
        num_key_value_heads=chance.choice([1, 2, 4]),
        sliding_window=None,
    ).save_pretrained(tmp_path)
    shape = shape_of(tmp_path)
    assert shape.is_tuned
    assert (shape.parameters, 0, shape.linear_widths) == ask_torch._sizes(str(tmp_path), "text")


@pytest.mark.parametrize(("architecture", "targets"), [("qwen3", ["q_proj"]), ("mixtral", None)])
def test_it_counts_what_the_trainer_holds(tiny, architecture, targets):
    policy = make_learner(tiny(architecture), trainer__lora={"targets": targets}).policy
    shape, count = shape_of(tiny(architecture)), lambda tensors: sum(map(torch.numel, tensors))
    assert shape.adapter_parameters(Lora(targets=targets)) == count(policy.parameters.values())
    assert shape.parameters == count(set(policy.frozen_parameters()))
    assert shape.is_tuned == policy.packed


def test_a_config_of_no_known_model_is_the_users_mistake(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "unheard-of"}')
    with pytest.raises(UserError, match="does not load as a causal model"):
        shape_of(tmp_path)
