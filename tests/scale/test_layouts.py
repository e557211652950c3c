"""Every layout of four ranks computes what one rank does, and opens the others' checkpoints."""

import pytest
import torch

from groupmesh.models.weights import read_weights
from tests.support.gradients import assert_same
from tests.support.layouts import LAYOUTS, gradient, on_ranks, relay
from tests.support.models import make_model

DENSE = [name for name in LAYOUTS if "experts" not in name]
TWO = ["extra terms", "all weights"]
FAMILIES = {
    "qwen3_moe": (["tensor experts", "hybrid"], TWO),
    "llama": (DENSE, [*TWO, "ppo", "empty shards", "score centering"]),
    "qwen3_moe, every layout": (list(LAYOUTS), TWO),
    **dict.fromkeys(("qwen2", "qwen3", "mistral", "gemma3_text"), (["tensor"], TWO)),
    **dict.fromkeys(("mixtral", "gpt_oss"), (["experts", "tensor experts"], TWO)),
    "qwen3_5_moe_text": (["fsdp", "experts"], TWO),
    **dict.fromkeys(("gpt2", "mamba", "qwen3_5", "gemma3"), (["hybrid"], TWO)),
}
MARKED = [
    pytest.param(n, marks=pytest.mark.runs if n in ("qwen3_moe", "qwen3_5") else pytest.mark.long)
    for n in FAMILIES
]


@pytest.mark.parametrize("family", MARKED)
def test_gradients_equal_those_of_one_rank(family, tmp_path, record_property):
    kind = family.partition(",")[0]
    # No layout divides the vocabulary, so shards are uneven.
    sizes = {"vocab_size": 275} | (
        {"num_local_experts": 4} if kind in ("mixtral", "gpt_oss") else {}
    )
    model, (layouts, cases) = make_model(tmp_path / "model", kind, **sizes), FAMILIES[family]
    jobs = [("gradient", model, case, layout) for case in cases for layout in layouts]
    alone, worst = {case: gradient(model, case) for case in cases}, 0.0
    for (_, _, case, layout), found in zip(jobs, on_ranks(jobs, tmp_path / "ranks"), strict=True):
        (actual, ours), (expected, theirs) = found, alone[case]
        error = float((actual - expected).norm() / expected.norm())
        assert error <= 1e-5, (case, layout)
        for name in ("loss", "grad_norm", "entropy"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-6), (case, layout)
        worst = max(worst, error)
    record_property("figures", f"{len(jobs)} cases, gradients within {worst:.1e}")


@pytest.mark.long
@pytest.mark.parametrize("case", ["extra terms", "all weights", "full ppo"])
def test_a_checkpoint_goes_from_each_layout_to_the_next(case, tmp_path, record_property):
    model = make_model(tmp_path / "model", "qwen3_moe", vocab_size=275, tie_word_embeddings=True)
    order = [None, *LAYOUTS, None]
    expected = [relay(model, case, tmp_path / "alone", n)[0] for n in range(1, len(order) + 1)]
    run = tmp_path / "run"
    found = [relay(model, case, run, 1)]
    jobs = [("relay", model, case, run, step, name) for step, name in enumerate(LAYOUTS, 2)]
    found += [*on_ranks(jobs, tmp_path / "ranks"), relay(model, case, run, len(order))]
    for step, ((weights, policy), wanted) in enumerate(zip(found, expected, strict=True)):
        # Adam divides by the gradient, so its rounding shows where that is nearly zero.
        assert_same(weights - expected[0] * bool(step), wanted - expected[0] * bool(step), 2e-3)
        published = torch.cat([x.flatten() for x in read_weights(policy).values()])
        assert torch.equal(published.sort()[0], weights[: len(published)].sort()[0])
    record_property("figures", f"{len(order)} steps, each under another layout")
