"""Writes the grammar of a reply: JSON that fits a schema, or calls that fit their tools."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from groupmesh.errors import UserError
from groupmesh.models import channels, reasoning
from groupmesh.models.chat import ChatFormat
from groupmesh.models.grammars import GrammarError
from groupmesh.protocol.sampling import MAX_GRAMMAR_BYTES
from groupmesh.tools.arguments import alternatives, function_of, properties_of, takes_text
from groupmesh.tools.parsing import CALL_OPENINGS

#: Compiling takes time that grows with the square of this.
MAX_PROPERTIES = 2000
# With free white space, a weak model can write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = "/(?s:.*)/"
_TEXT_LIMITS = {"pattern", "format", "minLength", "maxLength"}


@dataclass(frozen=True)
class ToolChoice:
    """What a reply may do with the tools that it is offered."""

    #: It must call one.
    required: bool = False
    #: It may call only these. Empty for all.
    names: tuple[str, ...] = ()
    #: It may make several calls.
    parallel: bool = True


def needs_grammar(schema: Any, tools: Sequence[Any], choice: ToolChoice) -> bool:
    if choice.required and not tools:
        raise UserError("tool_choice: it requires a call, and no tool is offered")
    is_strict = any(function_of(tool).get("strict") for tool in tools)
    return schema is not None or is_strict or (bool(tools) and choice != ToolChoice())


def reply_grammar(
    chat: ChatFormat,
    call_format: str,
    schema: dict[str, Any] | None,
    tools: Sequence[Any],
    choice: ToolChoice,
    thinking: reasoning.Thinking,
) -> str:
    """Returns a grammar that compiles, or raises a UserError that names what is at fault. It
    takes milliseconds or more, so call it in a thread."""
    functions = [function_of(tool) for tool in tools]
    if missing := set(choice.names) - {function["name"] for function in functions}:
        raise UserError(f"tool_choice: no tool is called {min(missing)!r:.80}")
    functions = [f for f in functions if not choice.names or f["name"] in choice.names]
    where = "schema" if schema is not None else "tools"
    _check_size(where, [schema, [function.get("parameters") for function in functions]])
    if chat.turn_end is None:
        raise UserError(f"{where}: the tokenizer has no token that ends a turn")
    writer = _Writer(chat, call_format)
    is_free = schema is None and not choice.required
    try:
        answers = [] if schema is None or choice.required else [writer.json(schema)]
    except GrammarError as error:
        raise UserError(f"schema: {error}") from None
    # The end is named, since a template's own may not be the tokenizer's EOS.
    end = f"<[{chat.turn_end}]>"
    if chat.has_channels:
        finals = [f"{answer} {end}" for answer in ([f"{_ANY}?"] if is_free else answers)]
        start = writer.in_channels(functions, finals, thinking)
    else:
        calls = [writer.calls(functions, choice.parallel, is_free)] if functions else []
        start = f"{writer.thought(thinking, is_free)} ({' | '.join(calls + answers)}) {end}"
    grammar = "\n".join([f"start: {start}", *writer.rules])
    try:
        chat.grammars.matcher(grammar)
    except GrammarError as error:
        raise UserError(f"{where}: {error}") from None
    return grammar


def _check_size(where: str, schemas: list[Any]) -> None:
    properties = 0

    def count(found: dict[str, Any]) -> dict[str, Any]:
        nonlocal properties
        properties += len(properties_of(found))
        return found

    try:
        if (size := len(text := json.dumps(schemas, allow_nan=False))) > MAX_GRAMMAR_BYTES:
            raise ValueError(f"it has {size >> 10} KiB, above {MAX_GRAMMAR_BYTES >> 10}")
        json.loads(text, object_hook=count)
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{where}: {error}") from None
    if properties > MAX_PROPERTIES:
        raise UserError(f"{where}: it has {properties} properties, above {MAX_PROPERTIES}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Writer:
    """Its methods return expressions of Lark, and add the rules that those name."""

    def __init__(self, chat: ChatFormat, call_format: str) -> None:
        self._chat, self._format = chat, call_format
        self.rules: list[str] = []

    def json(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            raise GrammarError("a schema must be a JSON object")
        body = f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"
        if problem := LLMatcher.validate_grammar(f"start: {body}"):
            raise GrammarError.of(problem)
        return self._rule(body)

    def thought(self, thinking: reasoning.Thinking, is_free: bool) -> str:
        if thinking == "none":
            return ""
        rest = self._until(_ANY, reasoning.CLOSE) + ("" if is_free else r" /\n{1,2}/?")
        return rest if thinking == "opened" else f"({self._tag(reasoning.OPEN)} {rest})?"

    def calls(self, functions: list[dict[str, Any]], parallel: bool, is_free: bool) -> str:
        """With `is_free`, text may come before the calls or in their place."""
        rest = self._rule(" | ".join(self._call(function) for function in functions))
        if self._format == "llama_json":
            # Apart, or the lexer could not tell it from the start of an answer in JSON.
            tag, opening = '{"name"', r'"{" "\"name\""'
        else:
            tag = "<tool_call>"
            opening = self._tag(tag)
        others = f' ("\\n"? {opening} {rest})*' if parallel else ""
        if not is_free:
            return f"{opening} {rest}{others}"
        self.rules.append(f"TEXT: {_ANY} & ~/(?s:.*)({CALL_OPENINGS[self._format]})(?s:.*)/")
        return f"TEXT? | {self._until('TEXT', tag)} {rest}{others}"

    def in_channels(
        self, functions: list[dict[str, Any]], finals: list[str], thinking: reasoning.Thinking
    ) -> str:
        """Writes a whole reply of gpt-oss's. Without `thinking`, its final channel is open."""
        channel, message = self._tag(channels.CHANNEL), self._tag(channels.MESSAGE)
        anew = f'{self._tag(channels.END)} {self._tag("<|start|>")} "assistant"'
        kind, calls = f'{self._tag("<|constrain|>")}? "json"', []
        for function in functions:
            to = _quoted(f" to=functions.{function['name']}")
            header = f'({to} {channel} "commentary" | {channel} "commentary" {to}) " " {kind}'
            calls.append(
                f"{header} {message} {self._arguments(function)} {self._tag(channels.CALL)}"
            )
        if thinking == "none":
            return " | ".join(finals or [f"{anew} {call}" for call in calls])
        bodies = calls + [f'{channel} "final" {message} {final}' for final in finals]
        return f'({channel} "analysis" {message} {_ANY}? {anew})? ({" | ".join(bodies)})'

    def _arguments(self, function: dict[str, Any]) -> str:
        """They follow their schema if they can, which only a strict function insists on."""
        name, parameters = function["name"], function.get("parameters") or {}
        write = self._elements if self._format == "qwen_xml" else self.json
        try:
            if not isinstance(parameters, dict):
                raise GrammarError("its parameters must be a JSON object")
            closed = {} if parameters else {"additionalProperties": False}
            return write(parameters | {"type": "object"} | closed)
        except GrammarError as error:
            if function.get("strict"):
                raise UserError(f"tools: {name:.80}: {error}") from None
            return self._any_arguments()

    def _call(self, function: dict[str, Any]) -> str:
        """Writes what follows a call's opening."""
        name, arguments = function["name"], self._arguments(function)
        if self._format == "llama_json":
            head = f': {_quoted(name)}, "parameters": '
            return f'{_quoted(head)} {arguments} "}}"'
        end = self._tag("</tool_call>")
        if self._format == "qwen_xml":
            head = f"\n<function={name}>\n"
            return f'{_quoted(head)} {arguments} "</function>\\n" {end}'
        head = f'{{"name": {_quoted(name)}, "arguments": '
        return f'"\\n"? {_quoted(head)} {arguments} "}}" "\\n"? {end}'

    def _any_arguments(self) -> str:
        if self._format != "qwen_xml":
            return self.json({"type": "object"})
        return rf'("<parameter=" /\w+/ ">\n" {self._until(_ANY, "</parameter>")} "\n")*'

    def _elements(self, parameters: dict[str, Any]) -> str:
        self.json(parameters)  # To refuse what the other formats refuse.
        elements = []
        for key, schema in properties_of(parameters).items():
            values = " | ".join(
                self._value(option, parameters) for option in alternatives(schema, parameters)
            )
            head = _quoted(f"<parameter={key}>\n")
            optional = "" if key in parameters.get("required", ()) else "?"
            elements.append(f'({head} ({values}) "\\n"){optional}')
        return " ".join(elements)

    def _value(self, schema: dict[str, Any], root: dict[str, Any]) -> str:
        end = "\n</parameter>"
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            texts = (value if isinstance(value, str) else json.dumps(value) for value in values)
            return " | ".join(_quoted(text + end) for text in texts)
        if not takes_text(schema):
            shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
            return f"{self.json(schema | shared)} {_quoted(end)}"
        if limits := _TEXT_LIMITS & schema.keys():
            raise GrammarError(f"qwen_xml cannot hold text to its {min(limits)}")
        return self._until(f"({_ANY} & ~/(?s:.*)<\\/parameter>(?s:.*)/)", end)

    def _until(self, text: str, tag: str) -> str:
        """Matches the text, up to and with the first of the tag."""
        if (written := self._tag(tag)).startswith("<["):
            return f"{text}? {written}"
        return self._rule(f"{text} {written}", "[lazy]")

    def _tag(self, tag: str) -> str:
        """llguidance matches an added token, such as Qwen's tags, only by its id."""
        first, *rest = self._chat.encode_text(tag)
        is_added = not rest and self._chat.grammars.tokenizer.is_special_token(first)
        return f"<[{first}]>" if is_added else _quoted(tag)

    def _rule(self, body: str, attribute: str = "") -> str:
        name = f"r{len(self.rules)}"
        self.rules.append(f"{name}{attribute}: {body}")
        return name
