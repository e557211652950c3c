"""A decoder's operations on a GPU: one Triton kernel for each, where torch launches several."""

from collections.abc import Sequence

import torch
from torch import Tensor

from groupmesh.models.cuda import require_close, to_device
from groupmesh_services.engine.builtin.addresses import step_table
from groupmesh_services.engine.builtin.kv_cache import KVCache
from groupmesh_services.engine.builtin.operations import Attention, Heads, Operations

# Triton's matmuls take no smaller side.
_SMALLEST_BLOCK = 16
_SWIGLU_BLOCK = 1024
_NO_WINDOW = 2**30


class TritonOperations(Operations):
    name = "Triton kernels"
    reads_prefixes = True

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        from groupmesh_services.engine.builtin.triton_kernels import rms_norm

        out, (rows, size) = torch.empty_like(x := x.contiguous()), x.shape
        rms_norm[rows,](out, x, weight, epsilon, size, _block(size), num_warps=8)
        return out

    def swiglu(self, both: Tensor) -> Tensor:
        from groupmesh_services.engine.builtin.triton_kernels import swiglu

        rows, size = len(both), both.shape[1] // 2
        out = both.new_empty(rows, size)
        swiglu[rows, -(-size // _SWIGLU_BLOCK)](out, both.contiguous(), size, _SWIGLU_BLOCK)
        return out

    def rope(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None = None, epsilon: float = 0
    ) -> None:
        from groupmesh_services.engine.builtin.triton_kernels import rope

        assert qkv.is_contiguous() and cos.is_contiguous() and sin.is_contiguous()
        tokens, heads, width = qkv.shape
        rotated = heads - self.heads.keys
        rope[tokens,](
            *(qkv, cos, sin, qkv if norm is None else norm, float(epsilon)),
            *(rotated, heads, width, norm is not None, _block(rotated), _block(width // 2)),
        )

    def for_step(
        self,
        suffixes: KVCache,
        prefixes: KVCache,
        prefix_of: Sequence[int],
        source_of: Sequence[int],
    ) -> Attention:
        table = step_table(suffixes, prefixes, prefix_of, source_of)
        return self.for_table(to_device(table, suffixes.tensor.device))

    def for_table(self, table: Tensor) -> Attention:
        """Returns the attention for an address table on the device, which may have more columns."""
        from groupmesh_services.engine.builtin.triton_kernels import decode_attention

        queries, keys, width = self.heads
        blocks = (max(_block(size), _SMALLEST_BLOCK) for size in (queries // keys, width))
        shape = keys, queries // keys, width, *blocks

        def attend(layer: int, qkv: Tensor, window: int = 0, sinks: Tensor | None = None) -> Tensor:
            out = qkv.new_empty(len(qkv), queries * width)
            # Two stages of tiles of this size fit the shared memory of any card.
            tile = (128 if width <= 128 else 64) // qkv.itemsize
            given = out, qkv, table, table.stride(0), layer, width**-0.5
            rule = window or _NO_WINDOW, qkv if sinks is None else sinks, sinks is not None
            decode_attention[len(table), keys](*given, *rule, *shape, tile, num_stages=2)
            return out

        return attend


def compare_with_torch(heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
    """Raises unless each kernel gives what torch gives in float32, on random numbers."""
    if heads.width % 8:
        raise ValueError("the attention kernel needs heads whose width is a multiple of 8")
    ours, plain, chance = TritonOperations(heads), Operations(heads), torch.Generator()

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=chance).to(device, dtype)

    x, weight = noise(3, 2 * heads.queries * heads.width), noise(2 * heads.queries * heads.width)
    require_close(ours.rms_norm(x, weight, 0.5), plain.rms_norm(x.float(), weight.float(), 0.5))
    require_close(ours.swiglu(x), plain.swiglu(x.float()))
    for norm in (noise(heads.queries + heads.keys, heads.width), None):
        qkv, turn = (
            noise(2, heads.queries + 2 * heads.keys, heads.width),
            noise(2, 2, 1, heads.width),
        )
        expected, (cos, sin) = qkv.to(torch.float32, copy=True), turn.float()
        ours.rope(qkv, turn[0], turn[1], norm, 0.5)
        plain.rope(expected, cos, sin, None if norm is None else norm.float(), 0.5)
        require_close(qkv, expected)

    # Three rows, of which the first and the last have not diverged.
    prefixes, suffixes, whole = KVCache(4), KVCache(8), KVCache(8, masked=True)
    source_of = [0, 1, 0]
    prefixes.extend([noise(4, heads.keys, length, heads.width) for length in (3, 70)])
    own = [noise(4, heads.keys, length, heads.width) for length in (66, 0)]
    suffixes.extend([own[n] for n in source_of], spare=1)
    whole.extend([torch.cat([prefixes[n], own[n]], 2).float() for n in source_of], spare=1)
    for window, sinks in ((0, None), (9, noise(heads.queries))):
        require_close(
            ours.for_step(suffixes, prefixes, source_of, source_of)(1, qkv, window, sinks),
            plain.for_step(whole, prefixes, [], source_of)(1, qkv.float(), window, sinks),
        )
    for row, (end, whole_end) in enumerate(zip(suffixes.lengths, whole.lengths, strict=True)):
        require_close(suffixes.tensor[2:, row, :, end], whole.tensor[2:, row, :, whole_end])


def _block(size: int) -> int:
    return 1 << (size - 1).bit_length()
