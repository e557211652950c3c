"""The sizes of a model that its memory depends on, read from its config alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from groupmesh.config.schema import Lora
from groupmesh.errors import UserError, describe
from groupmesh.formats.model_json import model_json
from groupmesh.memory.ask_torch import ask
from groupmesh.models import architecture
from groupmesh.models.architecture import attention_heads, cached_values
from groupmesh.vision.catalogue import family_of

# Names for the width of the feed-forward layers that one token passes, and how many it passes.
_MLP_WIDTHS = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    #: For each kind of linear layer, the sum of the inputs and outputs of all such layers.
    linear_widths: Mapping[str, int]
    #: Of the parameters, those in a mixture's experts.
    experts: int
    is_tuned: bool
    is_fused: bool
    #: For linear attention: a sequence's state, and a token's values in the mean layer.
    recurrent_bytes: int
    recurrent_values: float
    layers: int
    hidden: int
    mlp: int
    heads: int
    #: The widths of one token's queries, and of its keys.
    queries: int
    keys: int
    norms_heads: bool
    cached_values: int
    vocabulary: int
    #: Parameters outside the layers: the embedding, and the output layer unless that is tied.
    embeddings: int
    #: The dtype of the weights in the model's files.
    stored_dtype: str

    def adapter_parameters(self, lora: Lora) -> int:
        widths = self.linear_widths
        return lora.rank * sum(widths.get(kind, 0) for kind in lora.targets or widths)


def shape_of(folder: Path, family: str | None = None) -> ModelShape:
    from transformers import AutoConfig

    try:
        whole = AutoConfig.from_pretrained(folder)
        config, (heads, key_heads, width) = whole.get_text_config(), attention_heads(whole)
        hidden, vocabulary, values = config.hidden_size, config.vocab_size, cached_values(whole)
    except Exception as error:
        reason = describe(error).splitlines()[0]
        raise UserError(f"model: {folder} does not load as a causal model: {reason}") from None
    embeddings = vocabulary * hidden * (1 if getattr(config, "tie_word_embeddings", 0) else 2)
    multimodal, is_fused = (
        family_of(folder, family) is not None,
        architecture.is_plain_decoder(whole),
    )
    state, recurrent_values = architecture.recurrent_bytes(whole), 0.0
    if state:
        share = len(architecture.recurrent_layers(config)) / config.num_hidden_layers
        recurrent_values = share * config.linear_num_value_heads * config.linear_value_head_dim
    if is_fused and config is whole:  # Asking torch would add seconds to every start.
        in_layers, widths = _llama_sizes(config)
        parameters, experts = embeddings + in_layers, 0
    else:
        parameters, experts, widths = ask("sizes", str(folder), "images" if multimodal else "text")
    mlp = next(filter(None, (getattr(config, name, None) for name in _MLP_WIDTHS)), 4 * hidden)
    stored = model_json(folder)
    stored_dtype = stored.get("dtype") or stored.get("torch_dtype") or "float32"
    return ModelShape(
        parameters=parameters,
        linear_widths=widths,
        experts=experts,
        is_tuned=architecture.is_tuned(whole),
        is_fused=is_fused,
        recurrent_bytes=state,
        recurrent_values=recurrent_values,
        layers=config.num_hidden_layers,
        hidden=hidden,
        mlp=(max(mlp) if isinstance(mlp, list) else mlp)
        * (getattr(config, "num_experts_per_tok", None) or 1),
        heads=heads,
        queries=heads * width,
        keys=key_heads * width,
        norms_heads=config.model_type == "qwen3",
        cached_values=values,
        vocabulary=vocabulary,
        embeddings=embeddings,
        stored_dtype="quantized" if stored.get("quantization_config") else stored_dtype,
    )


def _llama_sizes(config: Any) -> tuple[int, dict[str, int]]:
    """Returns the parameter count of the layers and the last norm, and `linear_widths`."""
    heads, key_heads, width = attention_heads(config)
    hidden, mlp, kind = config.hidden_size, config.intermediate_size, config.model_type
    outputs = {"q_proj": heads * width, "k_proj": key_heads * width, "v_proj": key_heads * width}
    others = {"o_proj": heads * width, "gate_proj": mlp, "up_proj": mlp, "down_proj": mlp}
    layer = hidden * (sum(outputs.values()) + sum(others.values()) + 2)
    if kind == "qwen2":
        layer += sum(outputs.values())
    elif kind != "mistral" and config.attention_bias:
        layer += sum(outputs.values()) + hidden
    layer += (2 * mlp + hidden) * (kind == "llama" and config.mlp_bias) + 2 * width * (
        kind == "qwen3"
    )
    depth = config.num_hidden_layers
    widths = {name: depth * (hidden + size) for name, size in (outputs | others).items()}
    return depth * layer + hidden, widths
