"""Messages to tokens, and tokens back to text."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from groupmesh.errors import UserError, describe

Messages = list[dict[str, Any]]


def keep_torch_out() -> None:
    """For a process that only tokenizes: transformers then starts 2 s sooner, in 240 MB less."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


class ChatFormat:
    """A model's tokenizer with the template that a run uses. With none, prompts are raw text."""

    def __init__(self, folder: Path, template: str | None = None) -> None:
        from transformers import AutoTokenizer

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            raise UserError(f"model: no usable tokenizer in {folder}: {describe(error)}") from None
        if template:
            self.tokenizer.chat_template = None if template == "raw" else template
        self.raw = not self.tokenizer.chat_template
        self._vocabulary = max(self.tokenizer.get_vocab().values()) + 1
        self.stop_ids = sorted({*_declared_stop_ids(folder), *self._turn_ends()})

    def encode(self, messages: Messages) -> list[int]:
        return self.encode_many([messages])[0]

    def encode_many(self, conversations: Sequence[Messages]) -> list[list[int]]:
        texts = [self._render(messages) for messages in conversations]
        # A template writes its own BOS. Raw text gets the tokenizer's, unless it has one already.
        bos = self.tokenizer.bos_token_id
        encoded = self.tokenizer(texts, add_special_tokens=self.raw, verbose=False)["input_ids"]
        return [ids[1:] if self.raw and ids[:2] == [bos, bos] else ids for ids in encoded]

    def decode(self, token_ids: Sequence[int]) -> str:
        """An embedding may be wider than its tokenizer. Those ids are valid, and have no text."""
        known = [token for token in token_ids if token < self._vocabulary]
        return str(self.tokenizer.decode(known, skip_special_tokens=True))

    def _render(self, messages: Messages, *, reply: bool = True) -> str:
        if self.raw:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=reply
                )
            )
        except Exception as error:
            raise UserError(f"chat_template cannot render the prompt: {describe(error)}") from None

    def _turn_ends(self) -> list[int]:
        """The tokenizer's EOS, and the special token with which the template closes a reply."""
        eos = self.tokenizer.eos_token_id
        ends = [] if eos is None else [eos]
        if self.raw:
            return ends
        mark = "THE REPLY"
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}]
        after = self._render(turns, reply=False).partition(mark)[2].strip()
        special = {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        first = self.tokenizer.encode(after, add_special_tokens=False)[:1]
        return ends + [token for token in first if token in special]


def _declared_stop_ids(folder: Path) -> list[int]:
    ids: list[int] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        try:
            declared = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        except ValueError as error:
            raise UserError(f"{path}: not JSON: {error}") from None
        ids += [declared] if isinstance(declared, int) else declared or []
    return ids
