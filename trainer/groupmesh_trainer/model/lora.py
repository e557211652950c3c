"""Adds a LoRA adapter to a model with PEFT, and turns it off to get the reference model."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from transformers.pytorch_utils import Conv1D

from groupmesh.config.schema import Lora
from groupmesh.errors import UserError, suggest
from groupmesh.models.architecture import is_plain_decoder
from groupmesh.models.experts import expert_modules, expert_parameters
from groupmesh.process.entry import warn_user
from groupmesh_trainer.distributed.sharding import Scope


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """Zeroes the adapter's scale. PEFT's own switch also freezes it, which FSDP would remember."""
    layers = [module for module in model.modules() if hasattr(module, "set_scale")]
    try:
        for layer in layers:
            layer.set_scale("default", 0)
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def _is_open_to_change(module: Any) -> bool:
    if isinstance(module, torch.nn.Linear) and hasattr(module.weight, "quant_state"):
        return True
    return type(module) in (torch.nn.Linear, Conv1D) and module.weight.requires_grad


def adaptable_layers(
    model: Any, encoder: Collection[str], scope: Scope
) -> dict[str, torch.nn.Module]:
    """Returns the linear layers that are not frozen, and that the model really calls.

    Where it reads a layer's matrix directly, as state-space models do, the trainer would miss an
    adapter that the engine merges.
    """
    # PEFT refuses a state-space layer's output projection.
    refused = [getattr(m, "out_proj", None) for m in model.modules() if hasattr(m, "conv1d")]
    layers = {
        name: module
        for name, module in model.named_modules()
        if _is_open_to_change(module) and module not in refused
    }
    if is_plain_decoder(model.config):
        return layers
    called: set[torch.nn.Module] = set()
    with ExitStack() as hooks, torch.no_grad():
        for module in layers.values():
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: called.add(m)))
        ids = torch.arange(8, device=model.device)[None]
        scope(lambda: model(input_ids=ids, use_cache=False).logits)
    return {n: m for n, m in layers.items() if m in called or f"{n}.weight" in encoder}


def add_adapter(model: Any, lora: Lora, encoder: Collection[str], fuse: bool, scope: Scope) -> Any:
    """With `fuse`, each layer's matmuls are one node of the graph, for a base that is whole."""
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    from groupmesh_trainer.model.fused.linear import FusedLoraLinear

    linear, head = adaptable_layers(model, encoder, scope), model.get_output_embeddings()
    usual = {name.rpartition(".")[2] for name, layer in linear.items() if layer is not head}
    kinds = {name.rpartition(".")[2] for name in linear}
    for target in lora.targets or ():
        if target not in kinds:
            raise UserError(
                f"trainer.lora.targets: no layer is {target!r}. {suggest(target, kinds)}"
            )
    if experts := expert_modules(model):
        share = expert_parameters(model) / model.num_parameters()
        warn_user(
            f"LoRA leaves the experts and their routers as they are, such as "
            f"{next(iter(experts))}. They hold {share:.0%} of the weights. Set trainer.lora to "
            "null to train them"
        )
    settings = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=[n for n in linear if n.rpartition(".")[2] in (lora.targets or usual)],
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )
    if fuse:
        settings._register_custom_module({torch.nn.Linear: FusedLoraLinear})  # PEFT documents it.
    try:
        # An output layer's adapter is not the embedding's.
        with _without_bitsandbytes(model), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            adapted = get_peft_model(model, settings)
    except ValueError as error:
        raise UserError(
            f"trainer.lora: {error} Name other layers in trainer.lora.targets, or set lora to null"
        ) from None
    for module in adapted.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # Autocast would only cast it back.
    return adapted


def _without_bitsandbytes(model: Any) -> AbstractContextManager[object]:
    """PEFT would import it wherever it is installed, which takes as long as importing torch."""
    if getattr(model, "is_quantized", False):
        return nullcontext()
    return mock.patch.multiple(
        "peft.tuners.lora.model",
        create=True,
        is_bnb_available=lambda: False,
        is_bnb_4bit_available=lambda: False,
    )
