"""Turns messages into tokens, and tokens back into text."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from groupmesh.config import Config
from groupmesh.errors import UserError, describe
from groupmesh.formats.model_json import model_json
from groupmesh.media.marks import marks_of
from groupmesh.models import channels
from groupmesh.models.grammars import Grammars
from groupmesh.models.reasoning import CLOSE, OPEN
from groupmesh.protocol.messages import Messages
from groupmesh.v1.types_pb2 import Media
from groupmesh.vision.catalogue import TEXT_ONLY
from groupmesh.vision.processor import MediaProcessor

_MARK = "THE REPLY"
_TURN = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]


def keep_torch_out() -> None:
    """Blocks torch in a process that only tokenizes, which saves transformers 2 s and 240 MB."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


class Context(NamedTuple):
    token_ids: list[int]
    media: Sequence[Media] = ()


class ChatFormat:
    """A model's tokenizer with the template that a run uses. With none, prompts are raw text."""

    def __init__(
        self,
        folder: Path,
        template: str | None = None,
        media_processor: MediaProcessor | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        from transformers import AutoTokenizer

        self.media_processor = media_processor
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            raise UserError(f"model: no usable tokenizer in {folder}: {describe(error)}") from None
        if template:
            self.tokenizer.chat_template = None if template == "raw" else template
        elif processors := model_json(folder, "chat_template.json"):  # It knows about images.
            self.tokenizer.chat_template = processors["chat_template"]
        if variables:
            self.tokenizer.chat_template = _with_defaults(self.tokenizer.chat_template, variables)
        self.raw = not self.tokenizer.chat_template
        #: True if the template knows of reasoning.
        self.reasons = CLOSE in str(self.tokenizer.chat_template)
        #: True if it writes gpt-oss's channels.
        self.has_channels = channels.CHANNEL in str(self.tokenizer.chat_template)
        self.reasons |= self.has_channels
        #: What ends the reasoning, and begins the answer.
        self.end_of_reasoning = channels.FINAL_CHANNEL if self.has_channels else f"\n{CLOSE}\n\n"
        self.grammars = Grammars(lambda: self.tokenizer)
        self._vocabulary = max(self.tokenizer.get_vocab().values()) + 1
        added = self.tokenizer.added_tokens_decoder
        self._special = {i: token.content for i, token in added.items() if token.special}
        self._special_text = re.compile("|".join(map(re.escape, self._special.values())) or "(?!)")
        self._has_special_tags = CLOSE in self._special.values()
        calls = [
            i for i, text in self._special.items() if self.has_channels and text == channels.CALL
        ]
        ends = [*_declared_stop_ids(folder), *calls, *self._turn_ends()]
        self.stop_ids = sorted(set(ends))
        #: The template's own, or else the tokenizer's EOS.
        self.turn_end = ends[-1] if ends else None

    @classmethod
    def of(cls, folder: Path, config: Config, media: MediaProcessor | None = None) -> "ChatFormat":
        return cls(folder, config.chat_template, media, config.chat_template_kwargs)

    def encode(self, messages: Messages, tools: Sequence[Any] = ()) -> list[int]:
        return self.context(_text_only(messages), tools).token_ids

    def context(self, messages: Messages, tools: Sequence[Any] = ()) -> Context:
        return self._illustrated(
            self.render(messages, tools), messages, lambda text: list(self._encode_prompt(text))
        )

    @cached_property
    def _encode_prompt(self) -> Callable[[str], list[int]]:
        """The samples of a group, and the choices of a request, have one prompt."""
        return lru_cache(16)(lambda text: self.encode_rendered([text])[0])

    def encode_many(self, conversations: Sequence[Messages]) -> list[list[int]]:
        return self.encode_rendered([self.render(messages) for messages in conversations])

    def encode_rendered(self, texts: list[str]) -> list[list[int]]:
        # A template writes its own BOS. Raw text gets the tokenizer's, unless it has one already.
        bos = self.tokenizer.bos_token_id
        encoded = self.tokenizer(texts, add_special_tokens=self.raw, verbose=False)["input_ids"]
        return [ids[1:] if self.raw and ids[:2] == [bos, bos] else ids for ids in encoded]

    def encode_text(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def continuation(self, messages: Messages, *, closed: bool) -> list[int]:
        return self.context_after(_text_only(messages), closed=closed).token_ids

    def context_after(self, messages: Messages, *, closed: bool, called: str = "") -> Context:
        """Returns the tokens from the end of a sampled reply, through `messages`, to the next.

        They are rendered after a stand-in, because templates rewrite earlier turns, and so that
        the cost does not grow with the conversation. A reply is `closed` by its own stop token.
        gpt-oss's template signs a result with the name of the tool that the reply `called`.
        """

        def encode(text: str) -> list[int]:
            ids = self.encode_text(text)
            for index, token in enumerate(ids[:3] if closed else ()):
                if token in self.stop_ids and not self.decode(ids[:index]).strip():
                    return ids[index + 1 :]
            return ids

        if self.has_channels and messages and messages[0]["role"] == "tool":
            call = {"function": {"name": called or "tool", "arguments": {}}}
            turn = _TURN[0], {"role": "assistant", "content": "", "tool_calls": [call]}
            text = "".join(self.render([*turn, *messages]).partition(channels.CALL)[1:])
        else:
            text = self.render([*_TURN, *messages]).partition(_MARK)[2]
            text = text.removeprefix(channels.END) if self.has_channels and closed else text
        return self._illustrated(text, messages, encode)

    def decode(self, token_ids: Sequence[int], *, special: bool = False) -> str:
        """Returns the text. Ids that the embedding has and the tokenizer lacks have no text."""
        known = [token for token in token_ids if token < self._vocabulary]
        return str(self.tokenizer.decode(known, skip_special_tokens=not special))

    def decode_reply(self, token_ids: Sequence[int], *, special: bool = False) -> str:
        """Returns a reply's text with its reasoning in tags, even if those are special tokens or
        the model writes channels."""
        if self.has_channels:
            text = channels.from_channels(self.decode(token_ids, special=True))
        elif self._has_special_tags and not special:
            text = self.decode(token_ids, special=True)
        else:
            return self.decode(token_ids, special=special)
        return text if special else self.readable(text)

    def without_special(self, text: str) -> str:
        return self._special_text.sub("", text)

    def readable(self, text: str) -> str:
        """Removes special tokens, but for the tags of reasoning."""
        return self._special_text.sub(lambda token: token[0] * (token[0] in (OPEN, CLOSE)), text)

    def defused(self, text: str) -> str:
        """Breaks each special token with a zero-width space, so that the text cannot end a turn."""
        return self._special_text.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)

    def render(self, messages: Messages, tools: Sequence[Any] = (), *, reply: bool = True) -> str:
        if self.raw:
            return "\n\n".join(message["content"] for message in messages)
        if reply and messages and messages[-1].get("prefix") is True:
            # The reply goes on from this prefill. A template may have opened its tag already.
            start, prefill = self.render(messages[:-1], tools), str(messages[-1]["content"])
            if prefill.startswith("<think>") and start.rstrip().endswith("<think>"):
                return start + prefill.removeprefix("<think>").lstrip()
            return start + prefill
        if self.has_channels:
            messages = list(map(channels.to_channels, messages))
        if self.media_processor:
            shown = self.media_processor.content
            messages = [m | {"content": shown(m["content"] or "")} for m in messages]
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tools=list(tools) or None, tokenize=False, add_generation_prompt=reply
                )
            )
        except Exception as error:
            raise UserError(f"chat_template cannot render the prompt: {describe(error)}") from None

    def _illustrated(
        self, text: str, messages: Messages, encode: Callable[[str], list[int]]
    ) -> Context:
        if not (marks := marks_of(messages)):
            return Context(encode(text))
        if not self.media_processor:
            raise UserError(TEXT_ONLY)
        text, media = self.media_processor.expand(text, marks)
        self.media_processor.locate(media, ids := encode(text), self.tokenizer)
        return Context(ids, media)

    def _turn_ends(self) -> list[int]:
        """Returns the tokenizer's EOS, and the template's special token that ends a reply."""
        eos = self.tokenizer.eos_token_id
        ends = [] if eos is None else [eos]
        after = self.render(_TURN, reply=False).partition(_MARK)[2].strip()
        return ends + [token for token in self.encode_text(after)[:1] if token in self._special]


def _with_defaults(template: str | dict[str, str] | None, variables: Mapping[str, Any]) -> Any:
    """Writes the variables into the template, so that an exported model is prompted as it was
    trained."""
    for name in variables:
        if not re.search(rf"\b{name}\b", str(template)):
            raise UserError(f"chat_template_kwargs.{name}: the chat template does not use it")
    start = "".join(
        f"{{% if {name} is undefined %}}{{% set {name} = {value!r} %}}{{% endif %}}"
        for name, value in variables.items()
    )
    if isinstance(template, dict):
        return {name: start + text for name, text in template.items()}
    return f"{start}{template}"


def _text_only(messages: Messages) -> Messages:
    if marks_of(messages):
        raise UserError("token ids alone cannot carry an image or a video. Use `episode.chat`")
    return messages


def _declared_stop_ids(folder: Path) -> list[int]:
    ids: list[int] = []
    for name in ("config.json", "generation_config.json"):
        declared = model_json(folder, name).get("eos_token_id")
        ids += [declared] if isinstance(declared, int) else declared or []
    return ids
