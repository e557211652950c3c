import random

import pytest
import torch
from torch.nn.functional import pad

from groupmesh.models.matmul import matmul, packed_matmul
from groupmesh.models.native import avx

# Around the edges of tiles, panels and blocks.
SIZES = (1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 24, 32, 33, 97, 193, 601, 769, 1536, 1537)


def whole_numbers(rows, columns, dtype, chance):
    """Their sums are exact in float32, in any order. The matrix is a view, among NaNs."""
    room = torch.full((2 * rows + 2, 2 * columns + 2), torch.nan, dtype=dtype)
    if chance.random() < 0.5:
        room = room.T.contiguous().T
    step = chance.choice((1, 1, 2))
    view = room[1::step, 1::step][:rows, :columns]
    return view.copy_(torch.randint(-9, 10, (rows, columns)))


@pytest.mark.parametrize("seed", range(60))
def test_a_product_is_rounded_once_for_any_shape_and_strides(seed, threads, avx_dtype):
    torch.manual_seed(seed)
    chance, dtype = random.Random(seed), avx_dtype
    rows, depth, columns = chance.choices(SIZES, k=3)
    x, b = whole_numbers(rows, depth, dtype, chance), whole_numbers(depth, columns, dtype, chance)
    exact = x.float() @ b.float()
    assert torch.equal(avx.product(x, b), exact.to(dtype))
    margin = chance.choice((0, 40))
    room = torch.ones(rows + 2, columns + 2 * margin, dtype=dtype)
    avx.product(x, b, room[1:-1, margin : margin + columns])
    assert torch.equal(room, (pad(exact, (margin, margin, 1, 1)) + 1).to(dtype))
    assert torch.equal(packed_matmul(b.T, None)(x), exact.to(dtype))


def test_a_bias_is_added_before_the_rounding(avx_dtype):
    x, matrix = (torch.tensor([[256, 1]], dtype=avx_dtype), torch.ones(35, 2, dtype=avx_dtype))
    bias = -torch.arange(256, 221, -1).to(avx_dtype)
    for found in (matmul(x, matrix, bias), packed_matmul(matrix, bias)(x)):
        assert found.tolist() == [list(range(1, 36))]


@pytest.mark.parametrize("shape", [(0, 4, 3), (4, 0, 3), (4, 3, 0)])
def test_a_product_of_nothing_is_zeros(shape, avx_dtype):
    rows, depth, columns = shape
    x, b = torch.ones(rows, depth, dtype=avx_dtype), torch.ones(depth, columns, dtype=avx_dtype)
    assert torch.equal(avx.product(x, b), x.new_zeros(rows, columns))


@pytest.mark.parametrize("kind", ["packed", "plain"])
def test_a_rows_result_does_not_depend_on_the_others(kind, threads, avx_dtype):
    torch.manual_seed(0)
    matrix, x = (
        torch.randn(200, 1000).bfloat16().to(avx_dtype),
        torch.randn(700, 1000).to(avx_dtype),
    )
    x[3] = torch.nan
    narrow = avx.narrow_matmul(matrix, None)
    linear = narrow if kind == "packed" else lambda x: avx.product(x, matrix.T)
    together = linear(x)
    assert together.isnan().any(1).nonzero().tolist() == [[3]]
    assert all(torch.equal(linear(x[n : n + 1])[0], together[n]) for n in (0, 4, 650))
    exact, rounding = x[4:].double() @ matrix.T.double(), torch.finfo(avx_dtype).eps / 2
    torch.testing.assert_close(together[4:].double(), exact, atol=3e-4, rtol=rounding)


@pytest.mark.skipif(not avx.LANES, reason="no AVX2")
@pytest.mark.parametrize("place", [(0, 0), (8, 5), (36, 799)])
def test_weights_that_bfloat16_would_round_are_kept_whole(place):
    matrix = torch.ones(37, 800)
    matrix[place] += 2**-20
    assert avx.narrow_matmul(matrix, None) is None
    assert torch.equal(packed_matmul(matrix, None)(torch.eye(800)), matrix.T)
    assert torch.equal(matmul(torch.eye(800), matrix), matrix.T)
