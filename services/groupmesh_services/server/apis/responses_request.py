"""Reads a request of OpenAI's Responses API."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationError

from groupmesh.protocol.messages import Messages
from groupmesh_services.server.apis.exchange import Memory, Setting
from groupmesh_services.server.apis.openai_parts import IGNORED, ROLES, Choice, Format
from groupmesh_services.server.apis.reading import (
    Body,
    Json,
    MaxTokens,
    Part,
    Parts,
    Text,
    TopLogprobs,
    bad,
    call_entry,
    content_text,
    text_as,
)


class _Tool(Part):
    type: Literal["function"]
    name: Text
    description: Text = ""
    parameters: Json | None = None
    strict: bool = False


class _TextSettings(Part):
    format: Format = Field(default_factory=Format)


class _Item(Part):
    type: Literal[
        "message", "function_call", "function_call_output", "reasoning", "item_reference"
    ] = "message"
    id: Text = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    output: Parts = Field(default_factory=list)
    call_id: Text = ""
    name: Text = ""
    arguments: Any = ""


class Request(Body):
    ignored = (*IGNORED, "reasoning", "stream_options", "truncation", "max_tool_calls")
    only: ClassVar = {"background": [False], "context_management": [[]]}

    input: Annotated[list[_Item], text_as(lambda text: [{"role": "user", "content": text}])] = (
        Field(default_factory=list)
    )
    instructions: Text = ""
    previous_response_id: Text | None = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Choice
    parallel_tool_calls: bool = True
    text: _TextSettings = Field(default_factory=_TextSettings)
    max_output_tokens: MaxTokens | None = None
    top_logprobs: TopLogprobs = 0
    include: list[str] = Field(default_factory=list)
    store: bool = True

    def conversation(self, setting: Setting) -> Messages:
        """Returns the messages, without the instructions, which no later request inherits."""
        messages: Messages = []
        if self.previous_response_id:
            kept = _memory(setting, "previous_response_id").conversations
            if self.previous_response_id not in kept:
                raise bad("previous_response_id", "this episode has stored no such response")
            messages += kept[self.previous_response_id]
        added: Messages = []
        for number, item in enumerate(self.input):
            _add(added, f"input.{number}", item, setting)
        if not (messages or added):
            raise bad("input", "must be text, or a list with at least one item")
        return messages + added


def _memory(setting: Setting, where: str) -> Memory:
    if not setting.memory:
        raise bad(where, "nothing is stored outside an episode. Send the whole conversation")
    return setting.memory


def _add(messages: Messages, where: str, item: _Item, setting: Setting) -> None:
    """Adds an item. A reply's reasoning, text and calls are items of their own, and one message."""

    def reply_without(*keys: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, keys)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def text(key: str) -> str:
        return content_text(f"{where}.{key}", getattr(item, key), setting.intake)

    if item.type == "item_reference" or (item.model_fields_set == {"id"}):
        try:
            item = _Item.model_validate(_memory(setting, where).items.get(item.id))
        except ValidationError:
            raise bad(f"{where}.id", "this episode has stored no such item") from None
    if item.type == "reasoning":
        reasoning = text("content") or text("summary")
        reply_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = reasoning
    elif item.type == "function_call":
        entry = call_entry(where, item.call_id, item.name, item.arguments)
        reply_without().setdefault("tool_calls", []).append(entry)
    elif item.type == "function_call_output":
        messages.append({"role": "tool", "content": text("output"), "tool_call_id": item.call_id})
    elif item.role == "assistant":
        reply_without("content")["content"] = text("content")
    elif item.role:
        messages.append({"role": ROLES[item.role], "content": text("content")})
    else:
        raise bad(f"{where}.role", "a message needs one")
