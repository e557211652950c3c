"""Tells a reply's reasoning from its answer."""

import re
from typing import Literal

OPEN, CLOSE = "<think>", "</think>"
#: So many of a prompt's last tokens hold a tag and the white space after it.
ENDING_TOKENS = 12
CHANNEL = "<|channel|>"
FINAL_CHANNEL = f"<|end|><|start|>assistant{CHANNEL}final<|message|>"
_MESSAGE = re.compile(
    r"<\|channel\|>(\w*)(?:(?!<\|message\|>).)*+(?:<\|message\|>)?(.*?)(?:<\|end\|>|\Z)", re.DOTALL
)
#: Whether the prompt has opened the reasoning, the reply may open it, or it has no place.
Thinking = Literal["opened", "possible", "none"]


def thinking_after(prompt_end: str, prefill: str, template_reasons: bool) -> Thinking:
    """Goes by how the prompt ends, and by no tag that one of its messages quotes."""
    ending = prompt_end.rstrip()
    if ending.endswith(OPEN) or prefill.rfind(OPEN) > prefill.rfind(CLOSE):
        return "opened"
    return "possible" if template_reasons and not (prefill or ending.endswith(CLOSE)) else "none"


def split_reasoning(text: str, thinking: Thinking) -> tuple[str | None, str]:
    """Returns the reasoning, if any, and the answer. A reply that ends while reasoning has none."""
    if thinking != "opened" and not text.lstrip().startswith(OPEN):
        return None, text
    reasoning, _, answer = text.lstrip().removeprefix(OPEN).partition(CLOSE)
    return reasoning.strip(), answer.lstrip()


def from_channels(text: str) -> str:
    """Rewrites gpt-oss's messages with tags. All before the `final` channel is reasoning."""
    messages = _MESSAGE.findall(text)
    thoughts = [said for channel, said in messages if channel != "final"]
    answers = [said for channel, said in messages if channel == "final"]
    if not messages:
        return text
    reasoning = OPEN + "\n".join(thoughts) + CLOSE * bool(answers) if thoughts else ""
    return reasoning + "".join(answers)


class ChannelStream:
    """Does what `from_channels` does, token by token."""

    def __init__(self) -> None:
        self._header: str | None = ""
        self._is_reasoning = False

    def add(self, token: str) -> str | None:
        """Returns what stands for a token between messages' texts, or None for one inside."""
        if self._header is None and token != "<|end|>":
            return None
        self._header = (self._header or "") + token
        if token != "<|message|>":
            return ""
        was, is_final = self._is_reasoning, f"{CHANNEL}final" in self._header
        self._header, self._is_reasoning = None, not is_final
        return CLOSE * was if is_final else "\n" if was else OPEN
