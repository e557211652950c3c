"""What an agent asks of the model, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from groupmesh.agents.streaming import OnDelta
from groupmesh.protocol.messages import Messages
from groupmesh.tools.constraints import ToolChoice
from groupmesh.tools.dialect import call_entry
from groupmesh.tools.parsing import ParsedCalls, ToolCall


@dataclass(frozen=True)
class TokenLogprob:
    #: A token may hold part of a character.
    utf8: bytes
    logprob: float
    #: The likeliest tokens in its place.
    top: Sequence["TokenLogprob"] = ()


@dataclass(frozen=True)
class Reply:
    #: All that the model wrote, without special tokens.
    text: str
    #: To append to the conversation. Calls that could be read are in its `tool_calls`.
    message: dict[str, Any]
    #: Empty unless tools were offered.
    parsed: ParsedCalls
    #: True if the budget ended it.
    cut_off: bool
    prompt_tokens: int
    sampled_tokens: int
    #: The text without its reasoning and its calls.
    content: str = ""
    #: What it wrote between `<think>` and `</think>`.
    reasoning: str = ""
    #: How many of the sampled tokens that took.
    reasoning_tokens: int = 0
    #: How many of the prompt's tokens the engine had cached.
    cached_tokens: int = 0
    #: The stop string that ended it, if one did.
    stopped_by: str | None = None
    #: One for each token but the one that ends the turn, if `top_logprobs` was given.
    logprobs: Sequence[TokenLogprob] = ()

    @property
    def calls(self) -> list[ToolCall]:
        return self.parsed.calls

    @property
    def wants_tools(self) -> bool:
        """Tells if the reply calls a tool.

        One that cannot be read counts, since the model should be told so.
        """
        return bool(self.parsed.attempts)


@dataclass(frozen=True)
class Question:
    """Its fields are the arguments of `Episode.chat`."""

    messages: Messages
    tools: Sequence[Any] = ()
    max_tokens: int | None = None
    schema: dict[str, Any] | None = None
    #: It makes the ids of the reply's calls unique.
    turn: int = 1
    stop: Sequence[str] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    top_logprobs: int | None = None
    on_delta: OnDelta | None = None
    train: bool = True
    sampling: dict[str, Any] = field(default_factory=dict)


class Speaker(Protocol):
    async def answer(self, question: Question) -> Reply: ...


def as_message(text: str, parsed: ParsedCalls, preamble: str, turn: int) -> dict[str, Any]:
    if parsed.malformed or not parsed.calls:
        return {"role": "assistant", "content": text}
    calls = [call_entry(call, f"call{turn:03}{n:02}") for n, call in enumerate(parsed.calls)]
    return {"role": "assistant", "content": preamble.strip(), "tool_calls": calls}
