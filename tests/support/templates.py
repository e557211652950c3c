"""Today's chat templates, as TRL ships them, over a byte tokenizer with their special tokens."""

from importlib.util import find_spec
from pathlib import Path

from tests.support.models import make_tokenizer

QWEN = ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"]
HARMONY = [f"<|{name}|>" for name in ("start", "channel", "message", "constrain", "call", "return")]
# Each template's special tokens, of which the last ends a turn, and its other added ones.
TOKENS = {
    "qwen3": QWEN,
    "qwen3_5_think": QWEN,
    "llama3_1": (["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], []),
    "gemma3": (["<start_of_turn>", "<end_of_turn>"], []),
    "gptoss": (HARMONY, []),
    "deepseek_r1_distill": (["<think>", "</think>", "<\uff5cend\u2581of\u2581sentence\uff5c>"], []),
}


def tokenizer_for(name):
    templates = Path(find_spec("trl").origin).with_name("chat_templates")
    tokenizer = make_tokenizer((templates / f"{name}.jinja").read_text())
    special, added = TOKENS[name]
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(added)
    return tokenizer
