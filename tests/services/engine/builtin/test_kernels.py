"""The compiled kernels, against the same operations in torch and in float64."""

import random

import pytest
import torch

from groupmesh_services.engine.builtin.decoder import fastest_operations
from groupmesh_services.engine.builtin.kernels import Kernels
from groupmesh_services.engine.builtin.kv_cache import KVCache
from groupmesh_services.engine.builtin.operations import Heads, Operations, Prefill
from tests.support.gradients import CPU

# Widths for each size of vector, and from one query head for a key head to seven.
SHAPES = [Heads(9, 3, 64), Heads(7, 1, 128), Heads(2, 2, 48), Heads(4, 2, 8), Heads(2, 1, 6)]


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


def assert_close(actual, expected):
    tolerance = 2e-5 if actual.dtype == torch.float32 else 2**-8
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("heads", SHAPES, ids=str)
@pytest.mark.parametrize("rows", [1, 700])
def test_norms_gates_and_rotations(heads, dtype, rows):
    ours, theirs = Kernels(heads, dtype), Operations(heads)
    x, weight = (30 * torch.randn(rows, 202)).to(dtype), torch.randn(202).to(dtype)
    x[1:2, 3] = torch.nan
    assert_close(ours.rms_norm(x, weight, 0.5), theirs.rms_norm(x.double(), weight.double(), 0.5))
    assert_close(ours.swiglu(x), theirs.swiglu(x.double()))
    qkv = torch.randn(rows, heads.queries + 2 * heads.keys, heads.width).to(dtype)
    turn, expected = torch.randn(2, rows, 1, heads.width).to(dtype), qkv.double()
    ours.rope(qkv, *turn)
    theirs.rope(expected, *turn.double())
    assert_close(qkv, expected)


@pytest.mark.parametrize("seed", range(24))
def test_an_adapter_changes_only_its_own_rows_and_layers(dtype, seed, threads):
    chance = random.Random(seed)
    rows, inputs = chance.choice([1, 7, 33, 200]), chance.choice([1, 7, 16, 96])
    widths = chance.choices([1, 7, 16, 33, 96], k=chance.randint(1, 3))
    adapted = chance.sample(range(len(widths)), chance.randint(1, len(widths)))
    layers, change = [], []
    for n, width in enumerate(widths):
        rank = chance.choice([1, 7, 16, 33])
        up, down = torch.randn(width, rank) / 3, torch.randn(rank, inputs) / 9
        layers.append((width, (up, down) if n in adapted else None))
        change.append(up.double() @ down.double() * 1.5 * (n in adapted))
    places = torch.tensor(sorted(chance.sample(range(rows), chance.randint(1, rows))))
    x, y = (torch.randn(rows, size).to(dtype) for size in (inputs, sum(widths)))
    plain, expected = y.double(), y.double()
    expected[places] += x[places].double() @ torch.cat(change).T
    Kernels(SHAPES[0], dtype).for_adapter(layers, 1.5, x)(y, x, places)
    Operations(SHAPES[0]).for_adapter(layers, 1.5, plain)(plain, x.double(), places)
    assert_close(y, expected)
    assert_close(plain.float(), expected)


@pytest.mark.parametrize("heads", SHAPES, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_a_step_attends_over_prefix_and_suffix_and_extends_the_suffix(heads, dtype, seed):
    chance, prefixes, suffixes = random.Random(seed), KVCache(4), KVCache(8)

    def span(*lengths):
        return (3 * torch.randn(4, heads.keys, chance.choice(lengths), heads.width)).to(dtype)

    prefixes.extend([span(1, 63, 64, 200) for _ in range(3)])
    sources = [(chance.randrange(3), span(0, 1, 63, 64, 150)) for _ in range(6)]
    sources[-1][1][2, 0, :1] = torch.nan
    source_of = [0, 1, 0, 2, 3, 4, 2, 5, 0]
    prefix_of, own = zip(*(sources[n] for n in source_of), strict=True)
    suffixes.extend(own, spare=1)
    whole = KVCache(8, masked=True)
    whole.extend(
        [torch.cat([prefixes[s], t], 2).double() for s, t in zip(prefix_of, own, strict=True)], 1
    )

    qkv = torch.randn(6, heads.queries + 2 * heads.keys, heads.width).to(dtype)
    actual = Kernels(heads, dtype).for_step(suffixes, prefixes, prefix_of, source_of)(1, qkv)
    assert_close(
        actual, Operations(heads).for_step(whole, prefixes, [], source_of)(1, qkv.double())
    )
    for row, (end, whole_end) in enumerate(zip(suffixes.lengths, whole.lengths, strict=True)):
        assert_close(suffixes.tensor[2:, row, :, end], whole.tensor[2:, row, :, whole_end])


@pytest.mark.parametrize("heads", SHAPES, ids=str)
def test_a_prefill_attends_causally_after_its_prefix_and_what_was_cached(heads, dtype):
    ours, theirs = [], []
    for prefix, suffix, new in [(0, 70, 70), (65, 9, 2), (3, 1, 1), (0, 130, 1)]:
        whole = torch.randn(4, heads.keys, prefix + suffix, heads.width).to(dtype)
        ours.append(Prefill(whole[:, :, :prefix], whole[:, :, prefix:].clone(), new))
        theirs.append(Prefill(whole[:, :, :0], whole.double(), new))
    qkv = torch.randn(74, heads.queries + 2 * heads.keys, heads.width).to(dtype)
    actual = Kernels(heads, dtype).for_prefill(ours)(1, qkv)
    assert_close(actual, Operations(heads).for_prefill(theirs)(1, qkv.double()))
    for own, other in zip(ours, theirs, strict=True):
        assert_close(own.suffix, other.suffix[:, :, own.prefix.shape[2] :])


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_compiler_torch_does_the_work_and_the_log_says_so(compiler, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    assert type(fastest_operations(SHAPES[0], torch.float32, CPU)) is Operations
    assert "C compiler" in caplog.text
