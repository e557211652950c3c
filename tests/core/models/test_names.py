"""Qwen3.5's text layers have one name in its checkpoint, and another once they are loaded."""

import pytest
from safetensors.torch import load_file, save_file

from groupmesh.formats.policies import weights_file
from groupmesh.models.names import name_in_text_model
from groupmesh.v1.types_pb2 import PolicyVersion
from tests.support.builders import random_groups
from tests.support.gradients import make_learner
from tests.support.schedulers import Driver, gap


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all weights"])
def test_weights_are_written_as_the_checkpoint_names_them_and_read_either_way(tiny, tmp_path, lora):
    folder = tiny("qwen3_5")
    learner = make_learner(folder, trainer__lora=lora, trainer__learning_rate=0.01)
    learner.learn(random_groups())
    policy = learner.publish(tmp_path / "a", PolicyVersion())
    stored = load_file(file := weights_file(tmp_path / "a", policy.kind))
    layers = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in stored}
    published = load_file(folder / "model.safetensors")
    assert all(name in published or f"{name}.weight" in published for name in layers)
    result = Driver(folder).sample([5, 6], 12, policy=policy)
    save_file({name_in_text_model(name): x for name, x in stored.items()}, tmp_path / "older")
    for path in (file, tmp_path / "older"):
        resumed = make_learner(folder, trainer__lora=lora)
        resumed.policy.restore([path])
        assert gap(resumed, [5, 6], result) < 1e-4
