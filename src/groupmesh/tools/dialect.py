"""How one model is told about tools, writes its calls, and is shown their results."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from groupmesh.config.tools import ToolCalls
from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat
from groupmesh.protocol.messages import Messages
from groupmesh.tools.parsing import FORMATS, ToolCall, parse_tool_calls, write_tool_call
from groupmesh.tools.tool import ToolSpec

_PROBE = ToolSpec(
    "probe_tool", "A test.", {"type": "object", "properties": {"text": {"type": "string"}}}
)
_CALL = ToolCall(_PROBE.name, {"text": "a b"})
_RESULT = "probe result"


def call_entry(call: ToolCall, identifier: str | None) -> dict[str, Any]:
    """Builds an item of a message's `tool_calls`, as chat templates take it."""
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": identifier, "type": "function", "function": function}


@dataclass(frozen=True)
class Dialect:
    format: str = "hermes"
    #: The chat template knows tools. Otherwise they are spelt out in plain messages.
    native: bool = False
    #: The role that can hold instructions.
    instructor: str = "system"

    @classmethod
    def of(cls, chat: ChatFormat | None, settings: ToolCalls) -> "Dialect":
        """Sends one call through the template, the tokenizer and the parser."""
        wanted = FORMATS if settings.format == "auto" else (settings.format,)
        if chat is None:
            return cls(wanted[0])
        question = [{"role": "user", "content": "?"}]
        prompt = chat.render(question, [_PROBE.as_openai()])
        if settings.prompted or _PROBE.name not in prompt:
            return cls(wanted[0], False, "system" if _has_system_role(chat) else "user")
        reply = {"role": "assistant", "content": "", "tool_calls": [call_entry(_CALL, "call00000")]}
        whole = chat.render([*question, reply], [_PROBE.as_openai()], reply=False)
        ids = chat.encode_text(whole[_common_length(prompt, whole) :])
        ends = [index for index, token in enumerate(ids) if token in chat.stop_ids]
        text = chat.decode_reply(ids[: min(ends, default=len(ids))], special=True)
        working = [f for f in FORMATS if parse_tool_calls(text, f).attempts == [_CALL]]
        result = {"role": "tool", "tool_call_id": "call00000", "content": _RESULT}
        shows_results = _RESULT in chat.decode(chat.continuation([result], closed=True))
        if shows_results and (chosen := [f for f in wanted if f in working]):
            return cls(chosen[0], native=True)
        advice = f"Use {working[0]}" if working and shows_results else "Set tool_calls.prompted"
        problem = (
            f"{' or '.join(wanted)} cannot read" if shows_results else "has no place for results:"
        )
        raise UserError(
            f"tool_calls.format: no call would ever run. The chat template writes one as "
            f"{text.strip()!r:.200}, which {problem}. {advice}"
        )

    def spell_out(
        self, messages: Messages, tools: Sequence[Any] = ()
    ) -> tuple[Messages, list[Any]]:
        """Returns the messages and tools to give to the template."""
        if self.native:
            return messages, list(tools)
        plain: Messages = []
        for index, message in enumerate(messages):
            role, content = message["role"], message["content"]
            if role == "tool":
                role, content = "user", f"<tool_response>{content}</tool_response>"
                if index and messages[index - 1]["role"] == "tool":
                    content = f"{plain.pop()['content']}\n{content}"
            elif role == "user" and index and messages[index - 1]["role"] == "tool":
                content = f"{plain.pop()['content']}\n{content}"  # Gemma's roles must alternate.
            elif calls := message.get("tool_calls"):
                written = (write_tool_call(_from_entry(entry), self.format) for entry in calls)
                content = "\n".join([content, *written] if content else written)
            else:
                plain.append(message)
                continue
            plain.append({"role": role, "content": content})
        return self._instructed(plain, tools) if tools else plain, []

    def _instructed(self, messages: Messages, tools: Sequence[Any]) -> Messages:
        listed = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        example = write_tool_call(ToolCall("TOOL", {"PARAMETER": "VALUE"}), self.format)
        text = "\n".join(["You have these tools:", *listed, f"To call one, reply with {example}"])
        first, *rest = messages
        if first["role"] != self.instructor:
            return [{"role": self.instructor, "content": text}, *messages]
        parts = (
            [first["content"], text] if self.instructor == "system" else [text, first["content"]]
        )
        return [first | {"content": "\n\n".join(parts)}, *rest]


def _from_entry(entry: dict[str, Any]) -> ToolCall:
    function = entry.get("function", entry)
    arguments = function.get("arguments") or {}
    return ToolCall(
        function["name"], json.loads(arguments) if isinstance(arguments, str) else arguments
    )


def _common_length(prompt: str, whole: str) -> int:
    """Finds where the reply begins. The prompt may end in an opening tag that the history lacks."""
    length = next(
        (i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt)
    )
    tag = whole.rfind("<", 0, length)
    return tag if tag > whole.rfind(">", 0, length) else length


def _has_system_role(chat: ChatFormat) -> bool:
    try:
        messages = [{"role": "system", "content": _RESULT}, {"role": "user", "content": "?"}]
        return _RESULT in chat.render(messages)
    except UserError:
        return False
