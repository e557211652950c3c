"""The inner request, and what an API must do to translate it."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import grpc

from groupmesh.agents import Delta, Reply, TokenLogprob, ToolChoice
from groupmesh.media.intake import Intake
from groupmesh.protocol.messages import Messages
from groupmesh.server.statuses import Refusal
from groupmesh_services.server.apis.reading import Json

Kind = Literal["reasoning", "content"]
_CODES = {
    grpc.StatusCode.UNAUTHENTICATED: "invalid_api_key",
    grpc.StatusCode.OUT_OF_RANGE: "context_length_exceeded",
    grpc.StatusCode.NOT_FOUND: "model_not_found",
    grpc.StatusCode.UNIMPLEMENTED: "unknown_url",
}


@dataclass(frozen=True)
class Call:
    messages: Messages
    tools: list[Any]
    tool_choice: ToolChoice
    schema: Json | None
    max_tokens: int | None
    #: Those of temperature, top_p, top_k and seed that it names.
    sampling: Json
    #: The name that the caller gave.
    model: str
    stream: bool
    stop: Sequence[str] = ()
    top_logprobs: int | None = None
    n: int = 1


@dataclass
class Memory:
    """What later requests of an episode may name by its id."""

    #: For each response, the conversation up to its end.
    conversations: dict[str, Messages] = field(default_factory=dict)
    items: dict[str, Json] = field(default_factory=dict)


@dataclass(frozen=True)
class Setting:
    model: str
    intake: Intake | None = None
    #: None outside an episode, where nothing is kept.
    memory: Memory | None = None


class Exchange(ABC):
    """Is one request and its answer. Its constructor reads the request, and sets `call`."""

    call: Call
    #: What the API calls the inner request's parameters, for errors.
    names: ClassVar[dict[str, str]]
    #: Whether `opening` needs the prompt's length.
    opens_with_usage = False

    def __init__(self, given: Json, setting: Setting) -> None:
        self.setting, self.id, self.created = setting, secrets.token_hex(12), int(time.time())
        self._sent: dict[tuple[int, Kind], list[str]] = {}

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json:
        """Returns the answer to a request that does not stream."""

    def counted(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    @abstractmethod
    def opening(self, prompt_tokens: int) -> Iterator[str]:
        """Yields a stream's first events."""

    @abstractmethod
    def piece(self, choice: int, kind: Kind, text: str) -> Iterator[str]:
        """Yields the events for some text. All reasoning comes before any content."""

    @abstractmethod
    def closing(self, replies: Sequence[Reply]) -> Iterator[str]:
        """Yields the calls and the last events."""

    def delta(self, choice: int, delta: Delta) -> Iterator[str]:
        parts: dict[Kind, str] = {"reasoning": delta.reasoning, "content": delta.content}
        for kind, text in parts.items():
            if text:
                self._sent.setdefault((choice, kind), []).append(text)
                yield from self.piece(choice, kind, text)

    def rest(self, choice: int, reply: Reply) -> Iterator[str]:
        """Yields the text that was held back. A reply with calls loses its leading space."""

        def unsent(kind: Kind, whole: str) -> str:
            sent = "".join(self._sent.get((choice, kind), ()))
            return next((whole[len(s) :] for s in (sent, sent.lstrip()) if whole.startswith(s)), "")

        left = unsent("reasoning", reply.reasoning), unsent("content", reply.content)
        return self.delta(choice, Delta(*left))

    @classmethod
    def error(cls, refusal: Refusal, status: int) -> Json:
        """Returns OpenAI's shape."""
        parameter, colon, _ = str(refusal).partition(": ")
        error = {
            "message": str(refusal),
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": parameter if colon and status == 400 and " " not in parameter else None,
            "code": _CODES.get(refusal.code),
        }
        return {"error": error}

    @classmethod
    def error_event(cls, refusal: Refusal, status: int) -> str:
        return event(cls.error(refusal, status))


def event(data: Json) -> str:
    """Writes a server-sent event, which is named for its data's type if that has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def arguments_text(call: Json) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def openai_logprobs(tokens: Sequence[TokenLogprob]) -> list[Json]:
    def entry(token: TokenLogprob) -> Json:
        text = token.utf8.decode(errors="replace")
        return {"token": text, "bytes": list(token.utf8), "logprob": token.logprob}

    return [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]
