"""OpenAI's chat completions."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from groupmesh.agents import Reply
from groupmesh_services.server.apis.exchange import (
    Call,
    Exchange,
    Kind,
    Setting,
    arguments_text,
    event,
    openai_logprobs,
)
from groupmesh_services.server.apis.openai_parts import IGNORED, ROLES, Choice, Format
from groupmesh_services.server.apis.reading import (
    Body,
    Json,
    MaxTokens,
    Part,
    Parts,
    Stops,
    Text,
    TopLogprobs,
    bad,
    call_entry,
    content_text,
)

MAX_CHOICES = 128


class _Function(Part):
    name: Text
    arguments: Any = ""


class _ToolCall(Part):
    id: Text | None = None
    function: _Function


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = Field(default_factory=list)
    reasoning_content: Text | None = None
    tool_calls: list[_ToolCall] = Field(default_factory=list)
    tool_call_id: Text | None = None


class _StreamOptions(Part):
    include_usage: bool = False


class _Request(Body):
    ignored = (*IGNORED, "store", "reasoning_effort", "verbosity", "prediction")
    only: ClassVar = {
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "logit_bias": [{}],
        "modalities": [["text"]],
    }

    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Choice
    parallel_tool_calls: bool = True
    response_format: Format = Field(default_factory=Format)
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    stop: Stops = Field(default_factory=list)
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)


class ChatCompletions(Exchange):
    names: ClassVar = {"schema": "response_format"}

    def __init__(self, given: Json, setting: Setting) -> None:
        super().__init__(given, setting)
        request = _Request.read(given)
        for tool in request.tools:
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise bad("tools", "must be a list of functions, each with a name")
        if request.top_logprobs and not request.logprobs:
            raise bad("top_logprobs", "needs `logprobs` to be true")
        self._with_usage = request.stream_options.include_usage
        self.call = Call(
            [self._message(f"messages.{n}", m) for n, m in enumerate(request.messages)],
            *request.tool_choice.of(request.tools, request.parallel_tool_calls),
            request.response_format.constraint("response_format"),
            request.max_completion_tokens or request.max_tokens,
            request.sampling(),
            request.model,
            request.stream,
            request.stop,
            request.top_logprobs if request.logprobs else None,
            request.n,
        )

    def _message(self, where: str, given: _Message) -> Json:
        content = content_text(f"{where}.content", given.content, self.setting.intake)
        message: Json = {"role": ROLES[given.role], "content": content}
        if given.tool_calls:
            message["tool_calls"] = [
                call_entry(f"{where}.tool_calls", c.id, c.function.name, c.function.arguments)
                for c in given.tool_calls
            ]
        return message | given.model_dump(
            include={"tool_call_id", "reasoning_content"}, exclude_none=True
        )

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            message: Json = {"role": "assistant", "content": reply.content, "refusal": None}
            if reply.reasoning:
                message["reasoning_content"] = reply.reasoning
            if calls := _calls(reply):
                message |= {"content": reply.content or None, "tool_calls": calls}
            choices.append({"index": index, "message": message, **self._ending(reply)})
        return self._head("chat.completion") | {"choices": choices, "usage": _usage(replies)}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        for choice in range(self.call.n):
            yield self._chunk(choice, {"role": "assistant", "content": ""})

    def piece(self, choice: int, kind: Kind, text: str) -> Iterator[str]:
        yield self._chunk(choice, {"content" if kind == "content" else "reasoning_content": text})

    def closing(self, replies: Sequence[Reply]) -> Iterator[str]:
        for choice, reply in enumerate(replies):
            for index, call in enumerate(_calls(reply)):
                yield self._chunk(choice, {"tool_calls": [call | {"index": index}]})
            yield self._chunk(choice, {}, self._ending(reply))
        if self._with_usage:
            head = self._head("chat.completion.chunk")
            yield event(head | {"choices": [], "usage": _usage(replies)})
        yield "data: [DONE]\n\n"

    def _head(self, kind: str) -> Json:
        identity = {"id": f"chatcmpl-{self.id}", "object": kind}
        return identity | {"created": self.created, "model": self.setting.model}

    def _chunk(self, choice: int, delta: Json, ending: Json | None = None) -> str:
        entry = {"index": choice, "delta": delta, **(ending or {"finish_reason": None})}
        usage = {"usage": None} if self._with_usage else {}
        return event(self._head("chat.completion.chunk") | {"choices": [entry], **usage})

    def _ending(self, reply: Reply) -> Json:
        called = "tool_calls" in reply.message
        logprobs = {"content": openai_logprobs(reply.logprobs), "refusal": None}
        return {
            "finish_reason": "length" if reply.cut_off else "tool_calls" if called else "stop",
            "logprobs": None if self.call.top_logprobs is None else logprobs,
        }


def _calls(reply: Reply) -> list[Json]:
    return [
        call | {"function": call["function"] | {"arguments": arguments_text(call)}}
        for call in reply.message.get("tool_calls", ())
    ]


def _usage(replies: Sequence[Reply]) -> Json:
    prompt, sampled = replies[0].prompt_tokens, sum(reply.sampled_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": sampled,
        "total_tokens": prompt + sampled,
        "prompt_tokens_details": {"cached_tokens": replies[0].cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": sum(r.reasoning_tokens for r in replies)},
    }
