"""Anthropic's Messages API."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

import grpc
from pydantic import Field

from groupmesh.agents import Reply, ToolChoice
from groupmesh.protocol.messages import Messages
from groupmesh.server.statuses import Refusal
from groupmesh_services.server.apis.exchange import (
    Call,
    Exchange,
    Kind,
    Setting,
    arguments_text,
    event,
)
from groupmesh_services.server.apis.reading import (
    Body,
    Json,
    MaxTokens,
    Part,
    Stops,
    Text,
    bad,
    call_entry,
    content_text,
    function_tool,
    text_as,
)

# Some harnesses send this line, which changes with each request and so would start a sequence.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\s*")
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_BLOCKS: dict[Kind, str] = {"reasoning": "thinking", "content": "text"}
# Clients insist on one, and send it back.
_SIGNATURE = "groupmesh"
_as_blocks = text_as(lambda text: [{"type": "text", "text": text}])


class _Source(Part):
    type: Literal["base64", "url"]
    media_type: Text = ""
    data: Text = ""
    url: Text = ""


class _Content(Part):
    type: Literal["text", "image"]
    text: Text = ""
    source: _Source | None = None

    def as_part(self) -> Any:
        if not (source := self.source):
            return self.text
        return {
            "type": "image",
            "url": source.url or f"data:{source.media_type};base64,{source.data}",
        }


class _Block(_Content):
    type: Literal["text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"]  # type: ignore[assignment]
    thinking: Text = ""
    id: Text = ""
    name: Text = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: Text = ""
    content: Annotated[list[_Content], _as_blocks] = Field(default_factory=list)


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], _as_blocks]


class _Tool(Part):
    type: Literal["custom"] = "custom"
    name: Text
    description: Text = ""
    input_schema: Json | None = None
    strict: bool = False


class _Choice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Text = ""
    disable_parallel_tool_use: bool = False


class _Format(Part):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _OutputConfig(Part):
    format: _Format | None = None


class _Request(Body):
    ignored = (
        "cache_control",
        "context_management",
        "inference_geo",
        "metadata",
        "service_tier",
        "speed",
        "thinking",
    )

    messages: Annotated[list[_Message], Field(min_length=1)]
    system: Annotated[list[_Content], _as_blocks] = Field(default_factory=list)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _Choice = Field(default_factory=_Choice)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    max_tokens: MaxTokens | None = None
    stop_sequences: Stops = Field(default_factory=list)
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class AnthropicMessages(Exchange):
    names: ClassVar = {"schema": "output_config.format"}
    opens_with_usage = True

    def __init__(self, given: Json, setting: Setting) -> None:
        super().__init__(given, setting)
        request = _Request.read(given)
        system = "\n\n".join(filter(None, (_BILLING.sub("", b.text) for b in request.system)))
        messages: Messages = [{"role": "system", "content": system}] if system else []
        for number, message in enumerate(request.messages):
            messages += self._messages(f"messages.{number}.content", message)
        if messages[-1]["role"] == "assistant":
            if "tool_calls" in messages[-1]:
                raise bad("messages", "each tool_use needs a tool_result in the next message")
            messages[-1]["prefix"] = True
        tools = [
            function_tool(t.name, t.description, t.input_schema, t.strict) for t in request.tools
        ]
        choice, output = request.tool_choice, request.output_config.format or request.output_format
        names = (choice.name,) if choice.type == "tool" else ()
        parallel = not (names or choice.disable_parallel_tool_use)
        self.call = Call(
            messages,
            [] if choice.type == "none" else tools,
            ToolChoice(choice.type in ("any", "tool"), names, parallel),
            output.schema_ if output else None,
            request.max_tokens,
            request.sampling(),
            request.model,
            request.stream,
            request.stop_sequences,
        )
        self._streamed: list[Kind] = []

    def _messages(self, where: str, given: _Message) -> Messages:
        """Returns a `tool` message for each result in a turn, and one message for the rest."""

        def text(blocks: Sequence[_Content]) -> str:
            return content_text(where, [block.as_part() for block in blocks], self.setting.intake)

        def blocks(*kinds: str) -> list[_Block]:
            return [block for block in given.content if block.type in kinds]

        results = [
            {"role": "tool", "content": text(block.content), "tool_call_id": block.tool_use_id}
            for block in blocks("tool_result")
        ]
        message: Json = {"role": given.role, "content": text(blocks("text", "image"))}
        if thoughts := blocks("thinking"):
            message["reasoning_content"] = "".join(block.thinking for block in thoughts)
        if uses := blocks("tool_use"):
            message["tool_calls"] = [call_entry(where, use.id, use.name, use.input) for use in uses]
        return [*results, message] if message["content"] or not results else results

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        texts: dict[Kind, str] = {"reasoning": reply.reasoning, "content": reply.content}
        content = [_text_block(kind, text) for kind, text in texts.items() if text]
        content += map(_use_block, reply.message.get("tool_calls", ()))
        ending = {"content": content, **_ending(reply)}
        return self._message(reply.prompt_tokens, reply.sampled_tokens) | ending

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield event({"type": "message_start", "message": self._message(prompt_tokens, 0)})

    def piece(self, choice: int, kind: Kind, text: str) -> Iterator[str]:
        if kind not in self._streamed:
            yield from self._end_text()
            yield _block_event("start", len(self._streamed), content_block=_text_block(kind, ""))
            self._streamed.append(kind)
        delta = {"type": f"{_BLOCKS[kind]}_delta", _BLOCKS[kind]: text}
        yield _block_event("delta", len(self._streamed) - 1, delta=delta)

    def closing(self, replies: Sequence[Reply]) -> Iterator[str]:
        (reply,) = replies
        yield from self._end_text()
        for index, call in enumerate(reply.message.get("tool_calls", ()), len(self._streamed)):
            yield _block_event("start", index, content_block=_use_block(call) | {"input": {}})
            delta = {"type": "input_json_delta", "partial_json": arguments_text(call)}
            yield _block_event("delta", index, delta=delta)
            yield _block_event("stop", index)
        usage = {"input_tokens": reply.prompt_tokens, "output_tokens": reply.sampled_tokens}
        yield event({"type": "message_delta", "delta": _ending(reply), "usage": usage})
        yield event({"type": "message_stop"})

    @classmethod
    def error(cls, refusal: Refusal, status: int) -> Json:
        kind = _ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
        # Harnesses look for these words, and then shorten their history.
        hint = "prompt is too long. " if refusal.code == grpc.StatusCode.OUT_OF_RANGE else ""
        error: Json = {"type": kind, "message": f"{hint}{refusal}"}
        if str(refusal).startswith("thread: "):  # The SDK's tool runner then sends all messages.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    def _message(self, prompt_tokens: int, sampled_tokens: int) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.setting.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": sampled_tokens},
        }

    def _end_text(self) -> Iterator[str]:
        if self._streamed:
            index = len(self._streamed) - 1
            if self._streamed[index] == "reasoning":
                delta = {"type": "signature_delta", "signature": _SIGNATURE}
                yield _block_event("delta", index, delta=delta)
            yield _block_event("stop", index)


def _text_block(kind: Kind, text: str) -> Json:
    signed = {"signature": _SIGNATURE if text else ""} if kind == "reasoning" else {}
    return {"type": _BLOCKS[kind], _BLOCKS[kind]: text, **signed}


def _use_block(call: Json) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _block_event(name: str, index: int, **fields: Json) -> str:
    return event({"type": f"content_block_{name}", "index": index, **fields})


def _ending(reply: Reply) -> Json:
    reasons = {
        "max_tokens": reply.cut_off,
        "tool_use": "tool_calls" in reply.message,
        "stop_sequence": reply.stopped_by,
        "end_turn": True,
    }
    reason = next(name for name, holds in reasons.items() if holds)
    return {
        "stop_reason": reason,
        "stop_sequence": reply.stopped_by if reason == "stop_sequence" else None,
    }
