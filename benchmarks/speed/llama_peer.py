"""llama.cpp's own benchmark of batches, on the same weights in 16 bits. It samples nothing."""

import json
import subprocess
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from groupmesh.process.hardware import cores, cpu_has_bfloat16


def write_gguf(model: Path, path: Path) -> None:
    """It has no tokenizer, and its query and key rows keep their order, which costs no time."""
    config, writer = (
        json.loads((model / "config.json").read_bytes()),
        gguf.GGUFWriter(path, "llama"),
    )
    writer.add_tokenizer_model("none")
    for add, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
    ):
        add(config[key])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for stored, tensor in load_file(model / "model.safetensors").items():
        name = names.get_name(stored, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.float().numpy())
        elif cpu_has_bfloat16():
            raw = tensor.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.half().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_a_second(program: Path, weights: Path, samples: int, prompt: int, tokens: int) -> float:
    """Returns its rate of decoding. Prefill is left out."""
    sizes = {"-npp": prompt, "-ntg": tokens, "-npl": samples, "-c": samples * 256, "-t": cores()}
    command = [program, "-m", weights, "--output-format", "jsonl"]
    command += [str(word) for pair in sizes.items() for word in pair]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return json.loads(next(line for line in lines if line.startswith("{")))["speed_tg"]
