"""Tags the storages that are said to be on the GPU, and checks each operation's tensors."""

import threading
import weakref
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.pretend_cuda import kernels
from tests.support.pretend_cuda.graphs import Graph, capture

DEVICE, _HOST = torch.device("cuda", 0), torch.device("cpu")
#: Counts each `sync`, in which the host would wait for the GPU. If it is given a `peak`, that
#: follows the allocated bytes.
activity = Counter()
_tagged = weakref.WeakSet()
_state = threading.local()
_COPIES = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type"}
# These take their indices from either side, at the price of a sync.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Their results, or the shapes of those, depend on the values.
_READING = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "unique_dim"}
# CUDA has none of these kernels.
_ONLY_ON_A_CPU = ("mkldnn", "quantized")


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and tensor.untyped_storage() in _tagged


def allocated_bytes():
    return sum(storage.nbytes() for storage in _tagged)


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _place(tensor, gpu):
    (_tagged.add if gpu else _tagged.discard)(tensor.untyped_storage())
    return tensor


def _sync(what):
    if Graph.recording():
        raise RuntimeError(f"CUDA error: {what} is not permitted when the stream is capturing")
    activity["sync"] += 1


def _is_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class _Operations(TorchDispatchMode):
    """Sees every operation, those of the backward pass too."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operation, args, kwargs or {})

    def _run(self, operation, args, kwargs):
        name, given = operation.overloadpacket.__name__, _tensors(args, kwargs)
        gpu = [tensor for tensor in given if on_gpu(tensor)]
        host = [tensor for tensor in given if not on_gpu(tensor) and tensor.ndim]
        if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in gpu):
            raise RuntimeError(f"CUDA error: {operation} reads memory that was given back")
        if gpu and operation.namespace in _ONLY_ON_A_CPU:
            raise NotImplementedError(f"{operation} has no CUDA kernel")
        if gpu and host:
            are_indices = name in _INDEXING and not set(map(id, host)) - set(map(id, args[1]))
            if name not in _COPIES and not are_indices:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, cuda:0 and cpu, in {operation}"
                )
            _sync(name)
        elif gpu and (name in _READING or (name in _INDEXING and _has_mask(args[1]))):
            _sync(name)
        _state.in_kernel = True  # Those that are written in Python see the real device.
        try:
            result = operation(*args, **kwargs)
        finally:
            _state.in_kernel = False
        if gpu or (not given and getattr(_state, "makes_on_gpu", False)):
            known = {id(tensor.untyped_storage()) for tensor in given}
            for tensor in _tensors(result):
                if id(tensor.untyped_storage()) not in known:
                    _place(tensor, True)
            if "peak" in activity:
                activity["peak"] = max(activity["peak"], allocated_bytes())
            if graph := Graph.recording():
                graph.record_operation(operation, args, kwargs, result)
        return result


def _has_mask(indices):
    return any(index is not None and index.dtype == torch.bool for index in indices)


class _Calls(TorchFunctionMode):
    """Sees the calls from Python, in which devices are named."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "_parse_to", "device"):
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu") and isinstance(args[0], torch.Tensor):
            return _move(name, *args, **kwargs)
        if name == "histc":  # Only CUDA's takes integers.
            args = args[0].float(), *args[1:]
        if name == "pin_memory":
            return args[0].clone()
        if name in ("numpy", "__array__") and on_gpu(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist" and on_gpu(args[0]):
            _sync(name)
        asked = kwargs.get("device")
        if asked is not None and str(asked) == "meta":
            return function(*args, **kwargs)
        gpu = any(map(on_gpu, _tensors(args, kwargs))) if asked is None else _is_cuda(asked)
        if asked is not None:
            kwargs["device"] = _HOST
        from_data = name in ("tensor", "as_tensor", "new_tensor")
        if from_data and isinstance(args[name == "new_tensor"], torch.Tensor):
            return _move("to", function(*args, **kwargs), DEVICE if gpu else _HOST)
        if from_data and gpu:
            _sync(name)
        before, _state.makes_on_gpu = getattr(_state, "makes_on_gpu", False), gpu
        try:
            result = function(*args, **kwargs)
        finally:
            _state.makes_on_gpu = before
        return _place(result, gpu) if from_data or asked is not None else result


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, gpu):
        context.gpu = on_gpu(tensor)
        return _place(tensor.clone(), gpu)

    @staticmethod
    def backward(context, gradient):
        return _place(gradient.clone(), context.gpu), None


def _move(name, tensor, *args, copy=False, **kwargs):
    if name != "to":
        args, kwargs = (name,), {}
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        device = args[0].device
    if tensor.is_meta or (device is not None and device.type == "meta"):
        return tensor.to(device, dtype)
    gpu = on_gpu(tensor) if device is None else device.type == "cuda"
    if gpu != on_gpu(tensor):
        if not non_blocking or Graph.recording():
            _sync("a copy between the host and the device")
        tensor, copy = _Transfer.apply(tensor, gpu), False
    return tensor.to(dtype or tensor.dtype, copy=copy)


class _Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


def _device_of(tensor):
    pretends = on_gpu(tensor) and not getattr(_state, "in_kernel", False)
    return DEVICE if pretends else torch._C.TensorBase.device.__get__(tensor)


def _enter_modes():
    _Calls().__enter__()
    _Operations().__enter__()


def install(gigabytes=80):
    """From now on torch has one GPU, in this thread and in those that are started."""
    import bitsandbytes  # noqa: F401  (PEFT would import it later, when it would look for CUDA.)

    torch.Tensor.device = property(_device_of)
    torch.Tensor.is_cuda = property(lambda x: x.device.type == "cuda")
    torch.Tensor.is_cpu = property(lambda x: x.device.type == "cpu")
    card = SimpleNamespace(name="Pretend GPU", total_memory=int(gigabytes * 1e9), major=9, minor=0)
    card.memory_clock_rate, card.memory_bus_width = 2_619_000, 5120  # transformers asks for these.
    answers = {
        **dict.fromkeys(("init", "set_device", "synchronize", "empty_cache", "manual_seed_all")),
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        "current_stream": _Stream(),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (9, 0),
        "get_device_properties": card,
        "graph_pool_handle": (0, 1),
        "stream": nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.Stream, torch.cuda.CUDAGraph, torch.cuda.graph = _Stream, Graph, capture
    torch.accelerator.current_accelerator = lambda check_available=False: None

    set_up = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *a, **k: set_up(self, "cpu", *a, **k)
    backward, run_thread = torch.autograd._engine_run_backward, threading.Thread.run

    def backward_in_mode(*args, **kwargs):
        with _Calls():  # It is left while it handles `backward` itself.
            return backward(*args, **kwargs)

    torch.autograd._engine_run_backward = backward_in_mode
    threading.Thread.run = lambda self: (_enter_modes(), run_thread(self))
    kernels.install(on_gpu)
    _enter_modes()
