"""Which models take the tuned path. It needs only their config, and not torch."""

from typing import Any

_PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text")
# Their tokens meet only through transformers' attention interface, or in a gated delta rule.
_PLUGGABLE_DECODERS = (
    "gemma3_text",
    "gpt_oss",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
)
# The tuned path would ignore these.
_UNUSUAL = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
# These change RoPE at every position once a sequence passes some length.
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


def is_tuned(config: Any) -> bool:
    """Returns whether the model gets continuous batching, shared prefixes and packing."""
    text = config.get_text_config()
    return is_plain_decoder(config) or (
        text.model_type in _PLUGGABLE_DECODERS
        and not any(getattr(text, name, None) for name in _UNUSUAL)
        and _has_fixed_rope(text)
    )


def is_plain_decoder(config: Any) -> bool:
    """Returns whether its layers can be fused too: Llama's layout with full attention."""
    config = config.get_text_config()
    if config.model_type not in _PLAIN_DECODERS or config.hidden_act != "silu":
        return False
    return not sliding_window(config) and _has_fixed_rope(config)


def sliding_window(config: Any) -> int:
    """Returns how many tokens a windowed layer sees, with the current one, or 0 if none is."""
    config = config.get_text_config()
    layer_types = getattr(config, "layer_types", None)
    slides = not layer_types or "sliding_attention" in layer_types
    return (getattr(config, "sliding_window", None) or 0) * slides


def recurrent_layers(config: Any) -> list[int]:
    """Returns the layers of linear attention, which keep a state in place of keys and values."""
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    return [layer for layer, kind in enumerate(layer_types) if kind == "linear_attention"]


def recurrent_shapes(config: Any) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """Returns the shapes of such a layer's matrices, and of its convolution's last inputs."""
    config = config.get_text_config()
    heads, keys, values = (
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
    )
    channels = 2 * config.linear_num_key_heads * keys + heads * values
    return (heads, keys, values), (1, config.linear_conv_kernel_dim - 1, channels)


def recurrent_bytes(config: Any) -> int:
    """Returns the size of a sequence's state on the tuned path. It is float32."""
    if not (layers := recurrent_layers(config)) or not is_tuned(config):
        return 0
    return 4 * len(layers) * sum(a * b * c for a, b, c in recurrent_shapes(config))


def attention_heads(config: Any) -> tuple[int, int, int]:
    """Returns the query heads, key heads and head width. A model without attention has one head."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, width


def cached_values(config: Any) -> int:
    """Returns the KV cache's values per token, which is an estimate for unusual attention."""
    _, key_heads, width = attention_heads(config)
    layers = config.get_text_config().num_hidden_layers - len(recurrent_layers(config))
    return int(2 * max(layers, 1) * key_heads * width)


def _has_fixed_rope(config: Any) -> bool:
    rope = config.rope_parameters
    kinds = [rope] if "rope_type" in rope else rope.values()  # Or one for each type of layer.
    return not any(kind["rope_type"] in _LENGTH_DEPENDENT_ROPE for kind in kinds)
