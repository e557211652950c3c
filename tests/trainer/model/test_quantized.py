"""A base in 4 bits: NF4 under LoRA, and gpt-oss's MXFP4 checkpoints."""

import json
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file

from groupmesh.errors import UserError
from groupmesh.local.preflight import check_quantization
from groupmesh.models.loading import load_model
from groupmesh.models.saving import save_model
from groupmesh.v1.types_pb2 import PolicyVersion
from tests.support.builders import make_config, random_groups
from tests.support.gradients import CPU, assert_same, make_learner, samples_of
from tests.support.models import make_model, plain_log_probs, plain_model
from tests.support.schedulers import Driver, gap

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
def test_nf4_trains_as_plain_transformers_does_on_the_rounded_weights(tiny, tmp_path, kind):
    learner = make_learner(
        tiny(kind), trainer__quantization="nf4", algorithm__old_log_probs="trainer"
    )
    policy, model = learner.publish(tmp_path / "a", PolicyVersion()), plain_model(tiny(kind))
    for name, packed in learner.policy.model.named_parameters():
        if packed.dtype == torch.uint8:
            matrix = model.get_parameter(name.replace(".base_layer", ""))
            assert packed.nbytes == matrix.numel() // 2
            matrix.data = dequantize_4bit(packed.data, packed.quant_state)
    model = PeftModel.from_pretrained(model, tmp_path / "a", is_trainable=True).eval()
    samples = samples_of(groups := random_groups())
    expected = [
        plain_log_probs(model, b.prompt, b.tokens)[list(b.targets)]
        for sample in samples
        for b in sample.branches
    ]
    total = sum(-e.advantages[0] * x.sum() for e, x in zip(samples, expected, strict=True))
    (total / sum(map(len, expected))).backward()
    learner.learn(groups)
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    assert_same(learner.optimizer.gradient, gradient, tolerance=1e-4)
    assert 1e-3 < gap(learner, [5, 6], Driver(tiny(kind)).sample([5, 6], 20, policy=policy)) < 1


def test_a_quantized_base_gets_an_importance_sampling_correction(tiny):
    results = [
        make_learner(tiny(), trainer__quantization="nf4", **given).learn(random_groups())
        for given in (
            {},
            {"algorithm__rollout_weights": {}},
            {"algorithm__old_log_probs": "trainer"},
        )
    ]
    assert results[0]["grad_norm"] == results[1]["grad_norm"] != results[2]["grad_norm"]


@pytest.mark.parametrize("other", [{"trainer__lora": None}, {"trainer__shard": True}])
def test_it_needs_an_adapter_and_whole_ranks(other):
    with pytest.raises((UserError, ValueError), match="needs lora"):
        make_config(trainer__quantization="nf4", **other)


def with_quantization(folder, method):
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": method}
    (folder / "config.json").write_text(json.dumps(settings))


def test_mxfp4_experts_are_read_exactly(tmp_path):
    folder = make_model(tmp_path, "gpt_oss", intermediate_size=64)
    stored, expected = load_file(folder / "model.safetensors"), {}
    for name in [n for n in stored if n.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        powers = torch.randint(-7, -3, codes.shape[:-1])
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = (powers + 127).to(torch.uint8)
        values = E2M1[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** powers[..., None]
        expected[name] = values.flatten(2).mT
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    with_quantization(folder, "mxfp4")
    model = load_model(folder, torch.float32, CPU)
    assert len(expected) == 4
    assert all(model.get_parameter(name).equal(value) for name, value in expected.items())
    learner = make_learner(folder)
    policy = learner.publish(tmp_path / "a", PolicyVersion())
    assert gap(learner, [5, 6], Driver(folder).sample([5, 6], 20, policy=policy)) < 1e-4
    save_model(model, dict(model.named_parameters()), folder, tmp_path / "merged")
    assert all(
        plain_model(tmp_path / "merged").get_parameter(n).equal(v) for n, v in expected.items()
    )


def test_an_fp8_checkpoint_is_read_with_its_scales(tmp_path):
    folder = make_model(tmp_path, "qwen3", hidden_size=128, intermediate_size=128, head_dim=64)
    stored, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        stored[name] = (stored[name] * 64).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([n // 128 for n in stored[name].shape], 1 / 64)
        expected[name] = stored[name].float() / 64
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    with_quantization(folder, "fp8")
    model = load_model(folder, torch.float32, CPU)
    assert expected and all(model.get_parameter(n).equal(v) for n, v in expected.items())


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("awq", {}, r"quantized with 'awq'.*trainer\.quantization"),
        ("mxfp4", {"trainer__quantization": "nf4"}, "already quantized"),
        ("mxfp4", {"trainer__lora": None}, "vLLM keeps this model in mxfp4"),
    ],
)
def test_what_cannot_work_is_refused_before_the_start(tiny, tmp_path, method, given, message):
    with_quantization(folder := shutil.copytree(tiny(), tmp_path / "model"), method)
    with pytest.raises(UserError, match=message):
        check_quantization(make_config(folder, **given), folder, "vllm")
