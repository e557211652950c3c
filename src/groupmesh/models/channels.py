"""gpt-oss writes a reply as messages in channels. These are rewritten with Qwen's tags, for
reasoning and for calls, so that all else has one form to read."""

import json
import re
from typing import Any

from groupmesh.errors import UserError
from groupmesh.models.reasoning import CLOSE, OPEN, split_reasoning

CHANNEL, MESSAGE, END, CALL = "<|channel|>", "<|message|>", "<|end|>", "<|call|>"
FINAL_CHANNEL = f"{END}<|start|>assistant{CHANNEL}final{MESSAGE}"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def from_channels(text: str) -> str:
    """All that is neither a call nor in the `final` channel is reasoning."""
    if CHANNEL not in text:
        return text
    thoughts, answers = [], []
    for message in text.removesuffix(CALL).split(END):
        header, _, said = message.partition(MESSAGE)
        if opening := _call_opening(header):
            answers.append(f"{opening}{said}}}</tool_call>")
        elif f"{CHANNEL}final" in header:
            answers.append(said)
        elif CHANNEL in header:
            thoughts.append(said)
    reasoning = OPEN + "\n".join(thoughts) + CLOSE * bool(answers) if thoughts else ""
    return reasoning + "".join(answers)


def to_channels(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message as the template takes it, with the reasoning apart."""
    if message["role"] != "assistant":
        return message
    if len(calls := message.get("tool_calls") or ()) > 1:
        raise UserError("the chat template takes one tool call in each turn")
    reasoning, answer = split_reasoning(message.get("content") or "", "possible")
    thoughts = [reasoning or message.get("reasoning_content") or message.get("thinking")]
    if calls:
        thoughts, answer = [*thoughts, answer], ""
    parts = {"thinking": "\n".join(filter(None, thoughts)), "tool_calls": calls}
    return {"role": "assistant", "content": answer} | {k: v for k, v in parts.items() if v}


class ChannelStream:
    """Does what `from_channels` does, token by token, up to a call's arguments."""

    def __init__(self) -> None:
        self._header: str | None = ""
        self._is_reasoning = False

    def add(self, token: str) -> str | None:
        """Returns what stands for a token between messages' texts, or None for one inside."""
        if self._header is None and token != END:
            return None
        self._header = header = (self._header or "") + token
        if token != MESSAGE:
            return ""
        was, opening = self._is_reasoning, _call_opening(header)
        is_answer = bool(opening) or f"{CHANNEL}final" in header
        self._header, self._is_reasoning = None, not is_answer
        return CLOSE * was + opening if is_answer else "\n" if was else OPEN


def _call_opening(header: str) -> str:
    found = _RECIPIENT.search(header) if CHANNEL in header else None
    return f'<tool_call>{{"name": {json.dumps(found[1])}, "arguments": ' if found else ""
