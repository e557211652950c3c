"""Follows a reply token by token: to pass its text on, and to end it at a stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import regex

from groupmesh.models.channels import ChannelStream
from groupmesh.models.chat import ChatFormat
from groupmesh.models.reasoning import CLOSE, OPEN, Thinking

_TAGS = (OPEN, CLOSE, "<tool_call>")


@dataclass(frozen=True)
class Delta:
    """What a token adds to a reply's `reasoning` and its `content`. Both may be empty."""

    reasoning: str = ""
    content: str = ""


#: It is told of each token, and returns True to end the reply there.
OnDelta = Callable[[Delta], bool | None]


class ReplyStream:
    """Holds back text that may yet turn out to be a tag, a stop string or a tool call."""

    def __init__(
        self,
        chat: ChatFormat,
        thinking: Thinking,
        stop: Sequence[str],
        call_opening: str | None,
        on_delta: OnDelta | None,
    ) -> None:
        self._chat, self._stop, self._on_delta = chat, stop, on_delta
        self._channels = ChannelStream() if chat.has_channels else None
        self._undecoded: list[int] = []
        # So many of those have been decoded. They stay, since a token's text depends on them.
        self._decoded = 0
        self._tail, self._overlap = "", max(map(len, stop), default=0)
        self._held, self._is_starting, self._is_reasoning = "", True, thinking == "opened"
        self._is_over, self._trims = False, self._is_reasoning
        stops = list(map(regex.escape, stop))
        calls = [rf"\s*{call_opening}"] if call_opening else []
        self._reasoning_end = regex.compile(rf"\s*(?:{'|'.join([f'({CLOSE})', *stops])})")
        self._content_end = regex.compile("|".join([*stops, *calls])) if stops or calls else None

    def add(self, token: int) -> bool:
        """Returns True if the reply ends with this token."""
        tags = None
        if self._channels:
            tags = self._channels.add(self._chat.decode([token], special=True))
        text = self._text_of(token) if tags is None else tags
        self._tail = self._tail[-self._overlap :] + text if self._stop else ""
        has_left = self._on_delta and self._on_delta(self._release(text))
        return bool(has_left) or any(string in self._tail for string in self._stop)

    def _text_of(self, token: int) -> str:
        ids, decode = self._undecoded, self._chat.decode
        ids.append(token)
        before, now = decode(ids[: self._decoded]), decode(ids)
        if now == before:
            name = decode([token], special=True)
            return name if name in _TAGS else ""
        # A character has at most four bytes, so a longer run of broken ones stays broken.
        if now.endswith("\ufffd") and len(ids) - self._decoded < 16:
            return ""
        del ids[: self._decoded]
        self._decoded = len(ids)
        return now[len(before) :]

    def _release(self, text: str) -> Delta:
        if self._is_over:
            return Delta()
        self._held += text
        if self._is_starting:
            start = self._held.lstrip()
            if start.startswith(OPEN):
                self._held, self._is_reasoning, self._trims = start.removeprefix(OPEN), True, True
            elif OPEN.startswith(start):
                return Delta()
            self._is_starting = False
        reasoning = self._take(self._reasoning_end) if self._is_reasoning else ""
        return Delta(reasoning, "" if self._is_reasoning else self._take(self._content_end))

    def _take(self, end: regex.Pattern | None) -> str:
        """Returns the text that is surely before the end, and holds the rest."""
        held = self._held.lstrip() if self._trims else self._held
        found = end.search(held, partial=True) if end else None
        sure = found.start() if found else len(held)
        text = self._chat.readable(held[:sure])
        self._held, self._trims = held[sure:], self._trims and not text
        if found and not found.partial:
            if self._is_reasoning and found[1]:
                self._held, self._is_reasoning, self._trims = held[found.end() :], False, True
            else:
                self._is_over = True
        return text
