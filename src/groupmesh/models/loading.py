"""Loads a causal model onto the hardware that is here."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import GradientCheckpointingLayer

from groupmesh.errors import UserError, describe
from groupmesh.models.cuda import is_out_of_memory
from groupmesh.models.files import stored_quantization
from groupmesh.process.hardware import cpu_has_bfloat16


def pick_device(index: int = 0) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", index % torch.cuda.device_count())
    return torch.device("cpu")


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolves a dtype's name. `auto` takes bfloat16 only if native, as emulating it is slow."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.half}[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = cpu_has_bfloat16()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def one_thread() -> Iterator[None]:
    """Limits torch to one thread, for loading while other processes start too. Threads that wait
    for each other on busy cores take several times as long as one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def load_model(
    folder: Path,
    dtype: torch.dtype,
    device: torch.device,
    *,
    multimodal: bool = False,
    nf4: bool = False,
    distribute: Callable[[Any], None] | None = None,
    spill: Path | None = None,
) -> Any:
    """Loads in eval mode: dropout would make the trainer's logprobs differ from the sampler's.

    `distribute` shards the model while it is still empty, and this rank then reads only its part.
    With a `spill` folder the layers stay on the disk, for `stored_parameter`. A quantized
    checkpoint is unpacked whole in either case.
    """
    options: dict[str, Any] = {}
    if method := stored_quantization(folder, nf4=nf4):  # Their kernels have no gradient.
        kind = transformers.Mxfp4Config if method == "mxfp4" else transformers.FineGrainedFP8Config
        options["quantization_config"] = kind(dequantize=True)
    elif nf4:
        options = {"quantization_config": _nf4(dtype), "device_map": {"": device}}
    try:
        loader = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
        if distribute and not options:
            return _load_sharded(folder, dtype, device, multimodal, distribute).eval()
        if spill and not options:
            # It would warn that they are there.
            logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
            places = dict(_layers_on_disk(empty_model(folder, dtype, multimodal)))
            return loader.from_pretrained(
                folder, dtype=dtype, device_map=places, offload_folder=spill
            ).eval()
        model = loader.from_pretrained(folder, dtype=dtype, **options)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, UserError):
            raise
        reason = describe(error).splitlines()[0]
        raise UserError(f"model: {folder} does not load as a causal model: {reason}") from error
    if "device_map" not in options:
        for parameter in model.parameters() if options else ():
            parameter.data = parameter.data.to(dtype)  # The experts may come in bfloat16.
        if distribute:
            distribute(model)
        return model.to(device).eval()
    for module in model.eval().modules():
        # In eval mode, some CPUs repack such a matrix into a form that has no gradient.
        module.training = hasattr(getattr(module, "weight", None), "quant_state")
    return model


def empty_model(folder: Path, dtype: torch.dtype, multimodal: bool = False) -> Any:
    """Builds the model on the meta device, where it takes no memory."""
    loader = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        return loader.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)


def stored_parameter(model: Any, name: str) -> torch.Tensor:
    """Returns a parameter of a model that was loaded with `spill`."""
    from transformers.integrations.accelerate import load_offloaded_parameter

    held: torch.Tensor = model.get_parameter(name).data
    return load_offloaded_parameter(model, name).to(held.dtype) if held.is_meta else held


def _layers_on_disk(module: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield prefix + name, "cpu"
    for name, child in module.named_children():
        if isinstance(child, GradientCheckpointingLayer):
            yield prefix + name, "disk"
        elif any(isinstance(inner, GradientCheckpointingLayer) for inner in child.modules()):
            yield from _layers_on_disk(child, f"{prefix}{name}.")
        else:
            yield prefix + name, "cpu"


def _load_sharded(
    folder: Path,
    dtype: torch.dtype,
    device: torch.device,
    multimodal: bool,
    distribute: Callable[[Any], None],
) -> Any:
    """Overrides the step in which transformers shards a model, between building and filling it.
    Its own FSDP would make the output layer a unit, and ranks call that unequally often."""
    from transformers.distributed import DistributedConfig

    def instead(model: Any, *unused: object) -> Any:
        model.__class__ = kind
        distribute(model)
        return model

    kind = type(empty := empty_model(folder, dtype, multimodal))
    members = {"maybe_distribute_model": staticmethod(instead), "__module__": kind.__module__}
    loader: Any = type(kind.__name__, (kind,), members)
    options = {"device_map": {"": device}, "distributed_config": DistributedConfig(tp_size=1)}
    model = loader.from_pretrained(folder, config=empty.config, dtype=dtype, **options)
    # On the host a shard may be a view, which would keep the whole file mapped.
    return model._apply(torch.clone) if device.type == "cpu" else model


def _nf4(dtype: torch.dtype) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
