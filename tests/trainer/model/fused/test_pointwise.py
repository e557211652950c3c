"""Values and gradients, compiled and not, against autograd in float64."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import silu

from groupmesh.models.native import pointwise
from groupmesh_trainer.model.fused.pointwise import RoPE, SwiGLU, normed

pytestmark = pytest.mark.parametrize("rows", [1, 300])


@pytest.fixture(params=["float32", "bfloat16", "float32 in torch"])
def dtype(request, monkeypatch, threads):
    torch.manual_seed(0)
    dtype = getattr(torch, request.param.split()[0])
    assert pointwise.suits(torch.ones(1, dtype=dtype))
    if "torch" in request.param:
        monkeypatch.setattr(pointwise, "suits", lambda *tensors: False)
    return dtype


def compare(ours, definition, x):
    """The second row, if there is one, has a NaN. The output's gradient is not contiguous."""
    x[1:2, ..., 0] = torch.nan
    own, exact = x.detach().requires_grad_(), x.double().requires_grad_()
    found, expected = ours(own), definition(exact)
    slope = torch.randn(*found.shape, 2).to(x.dtype)[..., 0]
    found.backward(slope)
    expected.backward(slope.double())
    rounding = 2e-5 if x.dtype == torch.float32 else 2**-8
    for value, right in ((found, expected), (own.grad, exact.grad)):
        assert value.dtype == x.dtype
        torch.testing.assert_close(value.double(), right, rtol=rounding, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("shape", [(1,), (13,), (576,), (3, 64)], ids=str)
def test_rms_norm(dtype, rows, shape):
    norm = SimpleNamespace(weight=torch.randn(shape[-1]).to(dtype), variance_epsilon=0.5)
    x = (9 * torch.randn(rows, 2, *shape)).to(dtype)[:, 1]

    def definition(x):
        return x * (x.square().mean(-1, keepdim=True) + 0.5).rsqrt() * norm.weight

    compare(lambda x: normed(x, norm), definition, x)


@pytest.mark.parametrize("size", [1, 13, 1536])
def test_swiglu(dtype, rows, size):
    both = torch.randn(rows, 2 * size)
    both[0, :size] *= 100
    compare(SwiGLU.apply, lambda x: silu(x[:, :size]) * x[:, size:], both.to(dtype))


@pytest.mark.parametrize(("heads", "width"), [(1, 2), (3, 6), (9, 64)])
def test_rope_of_some_of_a_tokens_heads(dtype, rows, heads, width):
    x = torch.randn(rows, heads + 2, width).to(dtype)[:, 1:-1]
    cos, sin = torch.randn(2, rows, 1, width).to(dtype)
    compare(lambda x: RoPE.apply(x, cos, sin), lambda x: x * cos + x.roll(width // 2, -1) * sin, x)
