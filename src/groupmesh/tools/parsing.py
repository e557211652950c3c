"""Finds the tool calls in a model's text, in time that is linear in its length."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from groupmesh.errors import suggest
from groupmesh.formats.json_text import json_end, strict_json

_TAG = re.compile(r"</?tool_call>|</think>")
_AFTER_CALL = re.compile(r"\s*+(?:</tool_call>|(?=<tool_call>)|\Z)")
_SPACE = re.compile(r"\s*+")
_FUNCTION = re.compile(r"\s*+<function=([^<>\n]++)>")
_PARAMETER = re.compile(r"\s*+<parameter=([^<>\n]++)>")
_FUNCTION_END = re.compile(r"\s*+</function>")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Malformed:
    reason: str


@dataclass(frozen=True)
class ParsedCalls:
    #: Every attempt at a call, in the order written.
    attempts: list[ToolCall | Malformed]
    #: The text before the first of them.
    preamble: str

    @property
    def calls(self) -> list[ToolCall]:
        return [attempt for attempt in self.attempts if isinstance(attempt, ToolCall)]

    @property
    def malformed(self) -> int:
        return len(self.attempts) - len(self.calls)


# What was found, if anything, and where to go on reading.
_Found = tuple[ToolCall | Malformed | None, int]


def parse_tool_calls(text: str, format: str = "hermes") -> ParsedCalls:
    """Calls inside reasoning are ignored. `qwen_xml` has no types, so its values are text."""
    if format not in _READERS:
        raise ValueError(f"unknown tool format {format!r}. {suggest(format, _READERS)}")
    landmark, read = _READERS[format]
    attempts: list[ToolCall | Malformed] = []
    first = len(text)
    position, last_close, has_thought = 0, text.rfind("</think>"), False
    while found := landmark.search(text, position):
        position = found.end()
        if found[0] == "<think>":
            if position <= last_close:
                position, has_thought = text.index("</think>", position) + len("</think>"), True
        elif found[0] == "</think>":
            if not has_thought:  # The opening tag was in the prompt.
                attempts, has_thought = [], True
        else:
            attempt, position = read(text, found)
            if attempt:
                first = first if attempts else found.start()
                attempts.append(attempt)
    return ParsedCalls(attempts, text[:first] if attempts else text)


def write_tool_call(call: ToolCall, format: str) -> str:
    if format == "qwen_xml":
        parameters = "".join(
            f"<parameter={key}>\n{v if isinstance(v, str) else _json(v)}\n</parameter>\n"
            for key, v in call.arguments.items()
        )
        return f"<tool_call>\n<function={call.name}>\n{parameters}</function>\n</tool_call>"
    if format == "llama_json":
        return _json({"name": call.name, "parameters": call.arguments})
    return f"<tool_call>{_json({'name': call.name, 'arguments': call.arguments})}</tool_call>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_call(value: Any) -> ToolCall:
    if not isinstance(value, Mapping) or not isinstance(name := value.get("name"), str) or not name:
        raise ValueError('it has no "name"')
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = strict_json(arguments or "{}")
    if not isinstance(arguments, dict | None):
        raise ValueError("its arguments are not a JSON object")
    return ToolCall(name, arguments or {})


def _give_up(text: str, position: int, reason: str) -> _Found:
    tag = _TAG.search(text, position)
    return Malformed(reason), tag.start() if tag else len(text)


def _hermes(text: str, opening: re.Match[str]) -> _Found:
    space = _SPACE.match(text, opening.end())
    assert space
    end, whole = json_end(text, space.end())
    if not whole or not (closing := _AFTER_CALL.match(text, end)):
        return _give_up(text, space.end(), "it is not one whole JSON object")
    try:
        return _as_call(strict_json(text[space.end() : end])), closing.end()
    except ValueError as error:
        return Malformed(str(error)), closing.end()


def _llama_json(text: str, opening: re.Match[str]) -> _Found:
    end, whole = json_end(text, opening.start())
    if not whole:
        thought_ends = text.find("</think>", opening.end(), end)  # An open string may hide it.
        end = end if thought_ends < 0 else thought_ends
        return Malformed("it is not one whole JSON object"), max(end, opening.end())
    try:
        value = strict_json(text[opening.start() : end])
        # With no tags, an answer that happens to have a name would look like a call.
        is_answer = value.keys().isdisjoint({"parameters", "arguments"})
        return None if is_answer else _as_call(value), end
    except ValueError as error:
        return Malformed(str(error)), end


def _qwen_xml(text: str, opening: re.Match[str]) -> _Found:
    if not (function := _FUNCTION.match(text, opening.end())):
        return _give_up(text, opening.end(), "it has no <function=NAME>")
    arguments, position = {}, function.end()
    while parameter := _PARAMETER.match(text, position):
        if (end := text.find("</parameter>", parameter.end())) < 0:
            return Malformed("a parameter is not closed"), len(text)
        value = text[parameter.end() : end]
        arguments[parameter[1].strip()] = value.removeprefix("\n").removesuffix("\n")
        position = end + len("</parameter>")
    ending = _FUNCTION_END.match(text, position)
    if not ending or not (closing := _AFTER_CALL.match(text, ending.end())):
        return _give_up(text, position, "it does not end in </function></tool_call>")
    return ToolCall(function[1].strip(), arguments), closing.end()


#: What starts a call, as a pattern that Python and llguidance both read.
CALL_OPENINGS = {
    "hermes": "<tool_call>",
    "llama_json": r'\{\s*"(?:name|parameters|arguments|type"\s*:\s*"function)"',
    "qwen_xml": "<tool_call>",
}
_TAGGED = re.compile(f"</?think>|{CALL_OPENINGS['hermes']}")
_BARE = re.compile(f"</?think>|{CALL_OPENINGS['llama_json']}")
_READERS: dict[str, tuple[re.Pattern[str], Callable[[str, re.Match[str]], _Found]]] = {
    "hermes": (_TAGGED, _hermes),
    "llama_json": (_BARE, _llama_json),
    "qwen_xml": (_TAGGED, _qwen_xml),
}
FORMATS = tuple(_READERS)
