"""The Triton programs of a decoding step. They read any dtype, and compute in float32."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(out, x, weight, epsilon, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Applies RMSNorm, with one program for each row."""
    lanes = tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * SIZE + lanes, lanes < SIZE
    row = tl.load(x + at, real, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon)
    row *= tl.load(weight + lanes, real, 0.0).to(tl.float32)
    tl.store(out + at, row.to(out.dtype.element_ty), real)


@triton.jit
def swiglu(out, both, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Applies SwiGLU, with one program for each block of each row."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, real = both + 2 * row * SIZE + lanes, lanes < SIZE
    gate, up = tl.load(at, real, 0.0).to(tl.float32), tl.load(at + SIZE, real, 0.0).to(tl.float32)
    result = gate * tl.sigmoid(gate) * up
    tl.store(out + row * SIZE + lanes, result.to(out.dtype.element_ty), real)


@triton.jit
def rope(
    qkv,
    cos,
    sin,
    head_norm,
    epsilon,
    ROTATED: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    """Applies any head norm and RoPE in place to the first ROTATED heads, one program a token."""
    token, half = tl.program_id(0).to(tl.int64), WIDTH // 2
    heads, lanes = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    real, within = (heads < ROTATED) & (lanes < half), heads * WIDTH + lanes
    at = qkv + token * HEADS * WIDTH + within
    low, high = tl.load(at, real, 0.0).to(tl.float32), tl.load(at + half, real, 0.0).to(tl.float32)
    if NORMED:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / WIDTH + epsilon)[:, None]
        low *= factor * tl.load(head_norm + within, real, 0.0).to(tl.float32)
        high *= factor * tl.load(head_norm + within + half, real, 0.0).to(tl.float32)
    angle, inside = token * WIDTH + lanes, lanes < half
    new_low = low * tl.load(cos + angle, inside, 0.0) + high * tl.load(sin + angle, inside, 0.0)
    angle += half
    new_high = high * tl.load(cos + angle, inside, 0.0) + low * tl.load(sin + angle, inside, 0.0)
    tl.debug_barrier()  # In a small block, several threads read what one of them overwrites.
    tl.store(at, new_low.to(qkv.dtype.element_ty), real)
    tl.store(at + half, new_high.to(qkv.dtype.element_ty), real)


@triton.jit
def _keys_and_values(span, like, layer, head):
    """Returns pointers to one head's keys and values, from a span's four fields in the table."""
    start, part = tl.load(span).to(tl.pointer_type(like.dtype.element_ty)), tl.load(span + 1)
    keys = start + 2 * layer * part + head * tl.load(span + 2)
    return tl.multiple_of(keys, 16), tl.multiple_of(keys + part, 16)


@triton.jit
def _read(
    queries,
    top,
    total,
    sums,
    keys,
    values,
    start,
    length,
    scale,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """Extends a running softmax over the positions from `start` up to `length`."""
    lanes = tl.arange(0, BLOCK_WIDTH)[None, :]
    for first in range(tl.maximum(start, 0), length, TILE):
        places = first + tl.arange(0, TILE)
        at, real = places[:, None] * WIDTH + lanes, (places[:, None] < length) & (lanes < WIDTH)
        key, value = tl.load(keys + at, real, 0.0), tl.load(values + at, real, 0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(places[None, :] < length, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * kept + tl.sum(weights, 1)
        sums = tl.dot(weights.to(value.dtype), value, sums * kept[:, None], input_precision="ieee")
        top = new_top
    return top, total, sums


@triton.jit(do_not_specialize=["table_stride", "layer", "window"])
def decode_attention(
    out,
    qkv,
    table,
    table_stride,
    layer,
    scale,
    window,
    sinks,
    HAS_SINKS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SHARING: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """Writes each row's new key and value into its suffix, and computes its attention. There is one
    program for each row of the address table and each key head.

    Lengths and addresses come from the table, so one CUDA graph serves a cache of any size.
    A row of zeros is padding.
    """
    row, head = table + tl.program_id(0) * table_stride, tl.program_id(1)
    before = tl.load(row + 9).to(tl.int32) - 1
    if before >= 0:
        source, lanes = tl.load(row), tl.arange(0, BLOCK_WIDTH)
        token = qkv + source * (SHARING + 2) * KV_HEADS * WIDTH
        own = token + (SHARING * KV_HEADS + head) * WIDTH + lanes
        key = tl.load(own, lanes < WIDTH, 0.0)
        value = tl.load(own + KV_HEADS * WIDTH, lanes < WIDTH, 0.0)
        keys, values = _keys_and_values(row + 6, qkv, layer, head)
        tl.store(keys + before * WIDTH + lanes, key, lanes < WIDTH)
        tl.store(values + before * WIDTH + lanes, value, lanes < WIDTH)
        if tl.load(row + 1) != 0:
            members = tl.arange(0, BLOCK_SHARING)[:, None]
            at = (head * SHARING + members) * WIDTH + lanes[None, :]
            real = (members < SHARING) & (lanes[None, :] < WIDTH)
            queries = tl.load(token + at, real, 0.0)
            # The softmax begins with the token itself, which so need not be read back.
            top = tl.sum(queries.to(tl.float32) * key.to(tl.float32)[None, :], 1) * scale
            total = tl.full([BLOCK_SHARING], 1.0, tl.float32)
            sums = tl.zeros([BLOCK_SHARING, BLOCK_WIDTH], tl.float32)
            sums += value.to(tl.float32)[None, :]
            start = before + 1 - window
            top, total, sums = _read(
                queries,
                top,
                total,
                sums,
                keys,
                values,
                start,
                before,
                scale,
                WIDTH,
                BLOCK_WIDTH,
                TILE,
            )
            keys, values = _keys_and_values(row + 2, qkv, layer, head)
            length = tl.load(row + 5).to(tl.int32)
            start += length
            top, total, sums = _read(
                queries,
                top,
                total,
                sums,
                keys,
                values,
                start,
                length,
                scale,
                WIDTH,
                BLOCK_WIDTH,
                TILE,
            )
            if HAS_SINKS:
                own_heads = tl.arange(0, BLOCK_SHARING)
                sink = tl.load(sinks + head * SHARING + own_heads, own_heads < SHARING, 0.0)
                total += tl.exp(sink.to(tl.float32) - top)
            result = (sums / total[:, None]).to(out.dtype.element_ty)
            tl.store(out + source * SHARING * KV_HEADS * WIDTH + at, result, real)
