import random

import pytest
import torch
from torch.nn.functional import pad

from groupmesh.models.matmul import matmul, packed_matmul
from groupmesh.models.native import avx2

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="no AVX2")
# Around the edges of tiles, panels and blocks.
SIZES = (1, 2, 3, 5, 6, 7, 13, 15, 16, 17, 33, 97, 193, 601, 769)


def whole_numbers(rows, columns, chance):
    """Their sums are exact in any order. The matrix is a view, among NaNs."""
    room = torch.full((2 * rows + 2, 2 * columns + 2), torch.nan)
    if chance.random() < 0.5:
        room = room.T.contiguous().T
    step = chance.choice((1, 1, 2))
    view = room[1::step, 1::step][:rows, :columns]
    return view.copy_(torch.randint(-9, 10, (rows, columns)))


@pytest.mark.parametrize("seed", range(40))
def test_a_product_is_exact_for_any_shape_and_strides(seed, threads):
    torch.manual_seed(seed)
    chance = random.Random(seed)
    rows, depth, columns = chance.choices(SIZES, k=3)
    x, b = whole_numbers(rows, depth, chance), whole_numbers(depth, columns, chance)
    assert torch.equal(avx2.product(x, b), x @ b)
    margin = chance.choice((0, 20))
    room = torch.ones(rows + 2, columns + 2 * margin)
    avx2.product(x, b, room[1:-1, margin : margin + columns])
    assert torch.equal(room, pad(x @ b, (margin, margin, 1, 1)) + 1)
    bias = torch.arange(float(columns))
    assert torch.equal(avx2.narrow_matmul(b.T, bias)(x), x @ b + bias)


@pytest.mark.parametrize("shape", [(0, 4, 3), (4, 0, 3), (4, 3, 0)])
def test_a_product_of_nothing_is_zeros(shape):
    rows, depth, columns = shape
    product = avx2.product(torch.ones(rows, depth), torch.ones(depth, columns))
    assert torch.equal(product, torch.zeros(rows, columns))


@pytest.mark.parametrize("kind", ["packed", "plain"])
def test_a_rows_result_does_not_depend_on_the_others(kind, threads):
    torch.manual_seed(0)
    matrix, x = torch.randn(200, 1000).bfloat16().float(), torch.randn(700, 1000)
    x[3] = torch.nan
    narrow = avx2.narrow_matmul(matrix, None)
    linear = narrow if kind == "packed" else lambda x: avx2.product(x, matrix.T)
    together = linear(x)
    assert together.isnan().any(1).nonzero().tolist() == [[3]]
    assert all(torch.equal(linear(x[n : n + 1])[0], together[n]) for n in (0, 4, 650))
    torch.testing.assert_close(together[4:], x[4:] @ matrix.T, atol=3e-4, rtol=0)


@pytest.mark.parametrize("place", [(0, 0), (8, 5), (36, 799)])
def test_weights_that_bfloat16_would_round_are_kept_whole(place):
    matrix = torch.ones(37, 800)
    matrix[place] += 2**-20
    assert avx2.narrow_matmul(matrix, None) is None
    assert torch.equal(packed_matmul(matrix, None)(torch.eye(800)), matrix.T)
    assert torch.equal(matmul(torch.eye(800), matrix), matrix.T)
