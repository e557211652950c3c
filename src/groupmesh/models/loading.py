"""Loads a causal model onto the hardware that is here."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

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
) -> Any:
    """Loads in eval mode: dropout would make the trainer's logprobs differ from the sampler's."""
    options: dict[str, Any] = {}
    if method := stored_quantization(folder, nf4=nf4):  # Their kernels have no gradient.
        kind = transformers.Mxfp4Config if method == "mxfp4" else transformers.FineGrainedFP8Config
        options["quantization_config"] = kind(dequantize=True)
    elif nf4:
        options = {"quantization_config": _nf4(dtype), "device_map": {"": device}}
    try:
        loader = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
        model = loader.from_pretrained(folder, dtype=dtype, **options)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = describe(error).splitlines()[0]
        raise UserError(f"model: {folder} does not load as a causal model: {reason}") from error
    if "device_map" not in options:
        for parameter in model.parameters() if options else ():
            parameter.data = parameter.data.to(dtype)  # The experts may come in bfloat16.
        return model.to(device).eval()
    for module in model.eval().modules():
        # In eval mode, some CPUs repack such a matrix into a form that has no gradient.
        module.training = hasattr(getattr(module, "weight", None), "quant_state")
    return model


def save_model(model: Any, source: Path, target: Path) -> None:
    """Names the weights as `source` does. For one that was unpacked, transformers 5.17 would then
    lose the experts."""
    model.save_pretrained(target, save_original_format=not stored_quantization(source))


def _nf4(dtype: torch.dtype) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
