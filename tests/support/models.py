"""Tiny random models with a byte tokenizer, and plain transformers as the reference."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

BOS, EOS, TURN_END = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# Wider than the tokenizer's 260, as many real embeddings are.
VOCABULARY = 272
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {
    **_DECODER,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
ARCHITECTURES = {
    "llama": {**_DECODER, "tie_word_embeddings": True},
    "qwen2": {**_DECODER, "rope_parameters": _YARN},
    "qwen3": {**_DECODER, "head_dim": 16},
    "mistral": {**_DECODER, "sliding_window": None},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "gemma2": {**_DECODER, "head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": None},
    "mixtral": {**_DECODER, "num_local_experts": 3, "sliding_window": 9},
    "gemma3_text": {**_DECODER, **_WINDOWED, "head_dim": 16, "query_pre_attn_scalar": 9},
    "gpt_oss": {**_DECODER, **_WINDOWED, "head_dim": 16, "num_local_experts": 6},
    "qwen3_moe": {**_DECODER, **_EXPERTS},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
FUSED = ("llama", "qwen2", "qwen3", "mistral")
# The larger Gemma 3 and every Qwen3.5 are published with a vision encoder.
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
WITH_A_TOWER = {
    "gemma3": {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 224},
    "qwen3_5": {**_TOWER, "depth": 1, "num_heads": 1},
    "qwen3_5_moe": {**_TOWER, "depth": 1, "num_heads": 1},
}
TUNED = tuple(name for name in ARCHITECTURES if name not in ("gpt2", "gemma2", "mamba"))


def make_tokenizer(template=TEMPLATE):
    specials = ["<s>", "</s>", "<|end|>"]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    core.add_special_tokens(specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def make_model(folder, architecture="llama", template=TEMPLATE, **changes):
    torch.manual_seed(0)
    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    tower = WITH_A_TOWER.get(architecture)
    sizes = ARCHITECTURES[f"{architecture}_text" if tower else architecture]
    text = {"vocab_size": VOCABULARY, **ids, **sizes, **changes}
    parts = {"text_config": text, "vision_config": tower} if tower else text
    loader = AutoModelForImageTextToText if tower else AutoModelForCausalLM
    model = loader.from_config(AutoConfig.for_model(architecture, **parts))
    # Fresh biases are 0 and fresh norms 1, which would hide a path that ignored them.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # Or linear attention forgets at once, which hides its state.
            parameter.data -= 5
    model.save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def plain_log_probs(model, prompt, tokens, temperature=1.0):
    logits = model(input_ids=torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), list(tokens)]


def save_adapter(model, folder, dtype=torch.float32, safe_serialization=True, **settings):
    """Has PEFT write an adapter that is far from zero, and returns the model with it."""
    from peft import LoraConfig, get_peft_model

    defaults = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]}
    adapted = get_peft_model(plain_model(model), LoraConfig(**defaults | settings))
    torch.manual_seed(0)
    factors = [p for name, p in adapted.named_parameters() if "lora_" in name]
    for parameter in factors:
        parameter.data = (0.2 * torch.randn_like(parameter)).to(dtype)
    adapted.save_pretrained(folder, safe_serialization=safe_serialization)
    return adapted.float()
