"""Triton compiles for a GPU without one. tests/pretend_gpu checks what the kernels compute."""

import re

import pytest
import torch

from groupmesh_services.engine.builtin.addresses import FIELDS
from groupmesh_services.engine.builtin.operations import Heads
from groupmesh_services.engine.builtin.triton_operations import TritonOperations

triton = pytest.importorskip("triton", reason="Triton has wheels only for Linux")
TYPES = {torch.bfloat16: "*bf16", torch.half: "*fp16", torch.float32: "*fp32", torch.int64: "*i64"}


@pytest.mark.parametrize(
    ("capability", "shared_memory", "heads", "dtype"),
    [
        pytest.param(90, 227 * 1024, Heads(32, 8, 128), torch.bfloat16, id="Qwen3-8B on an H100"),
        pytest.param(86, 99 * 1024, Heads(14, 2, 64), torch.half, id="Qwen2.5-0.5B on an A10"),
        pytest.param(86, 99 * 1024, Heads(8, 4, 256), torch.bfloat16, id="Gemma 3 4B on an A10"),
    ],
)
def test_every_launch_compiles_and_fits_the_card(
    capability, shared_memory, heads, dtype, monkeypatch, tmp_path
):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = {}

    def compile_only(kernel, *arguments, grid, warmup, **options):
        given = dict(zip(kernel.arg_names, arguments, strict=True))
        constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr}
        signature = {name: _type_of(value) for name, value in given.items()}
        aligned = {
            (n,): [["tt.divisibility", 16]] for n, x in enumerate(arguments) if torch.is_tensor(x)
        }
        source = triton.compiler.ASTSource(
            kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
        )
        compiled[kernel.__name__] = triton.compile(
            source, GPUTarget("cuda", capability, 32), options
        )

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    operations, x = (
        TritonOperations(heads),
        torch.empty(2, heads.queries * heads.width, dtype=dtype),
    )
    qkv = x.new_empty(2, heads.queries + 2 * heads.keys, heads.width)
    operations.rms_norm(x, x[0], 1e-6)
    operations.swiglu(x)
    sinks = x[0] if heads.width == 64 else None
    operations.rope(qkv, x, x, x if capability == 90 else None, 1e-6)
    operations.for_table(torch.zeros(2, FIELDS, dtype=torch.int64))(0, qkv, 0, sinks)

    assert len(compiled) == 4
    assert all(kernel.metadata.shared <= shared_memory for kernel in compiled.values())
    # The cache is read 16 bytes at a time, ahead of the tensor cores that use it.
    attention = compiled["decode_attention"].asm["ptx"]
    assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", attention) and "mma" in attention


def _type_of(value):
    if torch.is_tensor(value):
        return TYPES[value.dtype]
    return "fp32" if isinstance(value, float) else "i32"
