"""OpenAI's Responses API."""

import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar

from groupmesh.agents import Reply
from groupmesh.server.statuses import Refusal
from groupmesh_services.server.apis.exchange import (
    Call,
    Exchange,
    Kind,
    Setting,
    arguments_text,
    event,
    openai_logprobs,
)
from groupmesh_services.server.apis.reading import Json, function_tool
from groupmesh_services.server.apis.responses_request import Request

_PARTS: dict[Kind, str] = {"reasoning": "reasoning_text", "content": "output_text"}
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class Responses(Exchange):
    names: ClassVar = {"schema": "text.format", "messages": "input"}

    def __init__(self, given: Json, setting: Setting) -> None:
        super().__init__(given, setting)
        request = Request.read(given)
        self._conversation, self._stores = request.conversation(setting), request.store
        self._echo = _ECHOED | {key: given[key] for key in _ECHOED if given.get(key) is not None}
        system = [{"role": "system", "content": request.instructions}]
        tools = [
            function_tool(t.name, t.description, t.parameters, t.strict) for t in request.tools
        ]
        has_logprobs = request.top_logprobs or "message.output_text.logprobs" in request.include
        self.call = Call(
            (system if request.instructions else []) + self._conversation,
            *request.tool_choice.of(tools, request.parallel_tool_calls),
            request.text.format.constraint("text.format"),
            request.max_output_tokens,
            request.sampling(),
            request.model,
            request.stream,
            top_logprobs=request.top_logprobs if has_logprobs else None,
        )
        self._numbers = itertools.count()
        # The text of each item that a stream has begun. The last is still open.
        self._streamed: dict[Kind, list[str]] = {}

    def counted(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        texts = self._streamed_texts() or _texts(reply)
        output = [self._item(kind, text, reply) for kind, text in texts.items()]
        output += self._call_items(reply)
        if self._stores and (memory := self.setting.memory):
            said = reply.message | {"content": reply.content}
            said |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
            memory.conversations[f"resp_{self.id}"] = [*self._conversation, said]
            memory.items |= {item["id"]: item for item in output}
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        }
        response = self._response("incomplete" if reply.cut_off else "completed")
        return response | {"output": output, "usage": usage}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def piece(self, choice: int, kind: Kind, text: str) -> Iterator[str]:
        if kind not in self._streamed:
            yield from self._end_text()
            yield from self._begin_text(kind)
        self._streamed[kind].append(text)
        yield self._text_event(kind, f"{_PARTS[kind]}.delta", delta=text, logprobs=[])

    def closing(self, replies: Sequence[Reply]) -> Iterator[str]:
        (reply,) = replies
        if "content" in _texts(reply) and "content" not in self._streamed:
            yield from self._end_text()
            yield from self._begin_text("content")
        yield from self._end_text(reply)
        for index, item in enumerate(self._call_items(reply), len(self._streamed)):
            place, text = {"item_id": item["id"], "output_index": index}, item["arguments"]
            begun = item | {"arguments": "", "status": "in_progress"}
            yield self._event("output_item.added", output_index=index, item=begun)
            yield self._event("function_call_arguments.delta", **place, delta=text)
            yield self._event(
                "function_call_arguments.done", **place, name=item["name"], arguments=text
            )
            yield self._event("output_item.done", output_index=index, item=item)
        response = self.whole(replies)
        yield self._event(response["status"], response=response)

    @classmethod
    def error_event(cls, refusal: Refusal, status: int) -> str:
        """The fields stand twice: the API's are flat, and OpenAI's SDK raises only for `error`."""
        error = cls.error(refusal, status)
        return event(error["error"] | error | {"type": "error", "sequence_number": 2**31 - 1})

    def _response(self, status: str) -> Json:
        cut_off = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._echo | {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.setting.model,
            "status": status,
            "error": None,
            "incomplete_details": cut_off,
            "output": [],
            "usage": None,
        }

    def _item(self, kind: Kind, text: str, reply: Reply | None = None) -> Json:
        part = {"type": _PARTS[kind], "text": text}
        if kind == "reasoning":
            return {"id": f"rs_{self.id}", "type": "reasoning", "summary": [], "content": [part]}
        logprobs = openai_logprobs(reply.logprobs) if reply else []
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "status": "in_progress"
            if not reply
            else "incomplete"
            if reply.cut_off
            else "completed",
            "content": [part | {"annotations": [], "logprobs": logprobs}],
        }

    def _call_items(self, reply: Reply) -> list[Json]:
        return [
            {
                "id": f"fc_{self.id}{number:02}",
                "type": "function_call",
                "status": "completed",
                "call_id": call["id"],
                "name": call["function"]["name"],
                "arguments": arguments_text(call),
            }
            for number, call in enumerate(reply.message.get("tool_calls", ()))
        ]

    def _streamed_texts(self) -> dict[Kind, str]:
        return {kind: "".join(pieces) for kind, pieces in self._streamed.items()}

    def _begin_text(self, kind: Kind) -> Iterator[str]:
        index, item = len(self._streamed), self._item(kind, "")
        self._streamed[kind] = []
        yield self._event("output_item.added", output_index=index, item=item | {"content": []})
        yield self._text_event(kind, "content_part.added", part=item["content"][0])

    def _end_text(self, reply: Reply | None = None) -> Iterator[str]:
        if self._streamed:
            kind, text = self._streamed_texts().popitem()
            item = self._item(kind, text, reply)
            (part,) = item["content"]
            logprobs = part.get("logprobs", [])
            yield self._text_event(kind, f"{_PARTS[kind]}.done", text=text, logprobs=logprobs)
            yield self._text_event(kind, "content_part.done", part=part)
            yield self._event("output_item.done", output_index=len(self._streamed) - 1, item=item)

    def _text_event(self, kind: Kind, name: str, **fields: object) -> str:
        item = f"{'rs' if kind == 'reasoning' else 'msg'}_{self.id}"
        index = len(self._streamed) - 1
        return self._event(name, item_id=item, output_index=index, content_index=0, **fields)

    def _event(self, name: str, /, **fields: object) -> str:
        return event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})


def _texts(reply: Reply) -> dict[Kind, str]:
    """A reply without calls has a message even if that is empty, or agents would ask again."""
    texts: dict[Kind, str] = {"reasoning": reply.reasoning} if reply.reasoning else {}
    if reply.content or "tool_calls" not in reply.message:
        texts["content"] = reply.content
    return texts
