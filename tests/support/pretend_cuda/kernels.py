"""Stands in for the kernels that only a GPU runs: FlashAttention's, and Triton's."""

from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.pretend_cuda.graphs import Graph, unwatched

_libraries = []


def _flash(query, key, value, query_ends, key_ends, most_queries, most_keys, causal, options):
    """By its documented rule: each sequence's last query lines up with its last key."""
    assert causal or options["window_size_right"] == 0
    assert query.dtype in (torch.float16, torch.bfloat16)
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (most_queries, most_keys) == (query_ends.diff().max(), key_ends.diff().max())
    starts = (query_ends, key_ends, key_ends)
    parts = [
        x.float().transpose(0, 1).tensor_split(ends[1:-1].tolist(), 1)
        for x, ends in zip((query, key, value), starts, strict=True)
    ]
    outputs, scale, left = [], options["scale"], options.get("window_size_left")
    for q, k, v in zip(*parts, strict=True):
        mask = torch.ones(q.shape[1], k.shape[1]).tril(before := k.shape[1] - q.shape[1]).bool()
        mask = mask if left is None or left < 0 else mask.triu(before - left)
        outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1).to(query.dtype).contiguous()


def _flash_forward(q, k, v, q_ends, k_ends, most_q, most_k, dropout, causal, debug, **options):
    with unwatched():
        output = _flash(q, k, v, q_ends, k_ends, most_q, most_k, causal, options)
        return output, torch.zeros(q.shape[1], len(q)), *(torch.zeros(2) for _ in range(3))


def _flash_backward(slope, q, k, v, out, lse, q_ends, k_ends, most_q, most_k, _, causal, *a, **o):
    def attend(*inputs):
        return _flash(*inputs, q_ends, k_ends, most_q, most_k, causal, o)

    excluded, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with unwatched(), excluded(keys.AutogradFunctionality, False), torch.enable_grad():
        inputs = tuple(x.detach().clone().requires_grad_() for x in (q, k, v))
        engine = torch.autograd.Variable._execution_engine
        return engine.run_backward((attend(*inputs),), (slope,), False, False, inputs, False, False)


def interpret_triton(on_gpu):
    """Triton's own interpreter runs a kernel's source on the host."""
    from triton.runtime import interpreter

    launch = interpreter.GridExecutor.__call__

    def checked_launch(executor, *args, **kwargs):
        if not all(on_gpu(x) for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        if graph := Graph.recording():
            graph.kernels.append(lambda: launch(executor, *args, **kwargs))
        else:
            with unwatched():
                launch(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = checked_launch
    # The tensors are on the host already, and tables point into them.
    interpreter.GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *args: None
    _mend(interpreter)


def _mend(interpreter):
    """It multiplies bfloat16's bits as integers, in 3.6 its loops fail with a recent NumPy, and it
    spends nearly all of its time on replacing the language's functions again."""
    language, builder = interpreter.tl, interpreter.InterpreterBuilder
    dot, patch, patched = builder.create_dot, interpreter._patch_lang, set()

    def widened_dot(self, a, b, *rest):
        return dot(self, *(self.cast_impl(x, language.float32) for x in (a, b)), *rest)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            language.tensor.__index__ = lambda self: int(self.handle.data.item())
        return SimpleNamespace(restore=lambda: None)

    builder.create_dot, interpreter._patch_lang = widened_dot, patch_once


def install(on_gpu):
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    interpret_triton(on_gpu)
