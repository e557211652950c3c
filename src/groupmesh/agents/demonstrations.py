"""Turns a supervised row into a trajectory, with the tokens that the model should have sampled."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from groupmesh.config.tools import ToolCalls
from groupmesh.data.targets import is_trained, tools_of
from groupmesh.errors import UserError
from groupmesh.media.marks import marks_of
from groupmesh.models.chat import ChatFormat, Context
from groupmesh.protocol.messages import Messages, from_messages, with_examples
from groupmesh.protocol.prompts import columns_of
from groupmesh.tools.dialect import Dialect
from groupmesh.v1 import types_pb2 as pb


class Demonstrations:
    def __init__(self, chat: ChatFormat, calls: ToolCalls, tools: Sequence[Any] = ()) -> None:
        """`tools` are the config's, which a row is shown unless it lists its own."""
        self._chat, self._calls, self._tools = chat, calls, tools

    def of(self, prompt: pb.Prompt) -> pb.Trajectory:
        """Gives each trained turn the context that the template makes for it. So where a template
        rewrites earlier turns, as it may to drop their reasoning, another sequence begins."""
        messages, tools = from_messages(prompt.messages), tools_of(columns_of(prompt))
        if self._tools and not tools:
            tools = list(self._tools)
            messages = with_examples(messages, self._calls.model_dump()["examples"])
        trajectory, known = pb.Trajectory(stop_reason=pb.FINISH_REASON_STOP), list[int]()
        for message in from_messages(prompt.target):
            if messages[-1].get("prefix") and message["role"] == "assistant":
                prefill = messages[-1]["content"]
                message["content"] = prefill + message["content"].removeprefix(prefill)
            if is_trained(message):
                context, reply = self._turn(messages, message, tools)
                known = _extend(trajectory, known, context, reply)
                trajectory.turns += 1
                trajectory.response = self._chat.decode(reply)
            elif message["role"] == "tool":
                message["content"] = self._chat.defused(message["content"])
            messages = [*_without_prefill(messages), message]
        if trajectory.turns > 1:
            trajectory.messages.extend(prompt.target)
        return trajectory

    @cached_property
    def _dialect(self) -> Dialect:
        return Dialect.of(self._chat, self._calls)

    def _turn(
        self, before: Messages, reply: dict[str, Any], tools: list[Any]
    ) -> tuple[Context, list[int]]:
        chat, whole = self._chat, [*_without_prefill(before), reply]
        if marks_of([reply]):
            raise UserError("an assistant turn holds an image or a video, which no model can write")
        if tools or any(m["role"] == "tool" or m.get("tool_calls") for m in whole):
            before = self._dialect.spell_out(before, tools)[0]
            whole, tools = self._dialect.spell_out(whole, tools)
        asked = chat.render(before, tools)
        text = self._reply_text(asked, whole, tools, before[-1])
        start, both = chat.encode_rendered([asked, asked + text])
        # If a token spans the boundary, the prompt stays as an engine would be given it.
        ids = both[len(start) :] if both[: len(start)] == start else chat.encode_text(text)
        context = chat.context(before, tools) if marks_of(before) else Context(start)
        return context, self._closed(ids)

    def _reply_text(
        self, asked: str, whole: Messages, tools: list[Any], last: dict[str, Any]
    ) -> str:
        """Returns what the template writes after the prompt, unless it loses some of the reply."""
        content: str = whole[-1]["content"]
        rendered = self._chat.render(whole, tools, reply=False)
        follows = not self._chat.raw and rendered.startswith(asked)
        if follows and (self._chat.has_channels or content.strip() in rendered[len(asked) :]):
            return rendered[len(asked) :]
        if whole[-1].get("tool_calls"):
            raise UserError(
                "the chat template loses part of a turn that calls a tool. Set tool_calls.prompted"
            )
        if last.get("prefix"):
            return content.removeprefix(last["content"])
        if asked.rstrip().endswith("<think>"):  # The template has opened the reasoning.
            if "</think>" not in content:
                return f"</think>\n\n{content}"
            return content.lstrip().removeprefix("<think>").lstrip()
        return content

    def _closed(self, ids: list[int]) -> list[int]:
        """Ends the reply with the token that ends a turn. A separator after that is context."""
        chat = self._chat
        end = next((n for n, token in enumerate(ids) if token in chat.stop_ids), None)
        if end is None:
            if chat.turn_end is None:
                raise UserError("the tokenizer has no token that ends a turn")
            return [*ids, chat.turn_end]
        if chat.decode([token for token in ids[end:] if token not in chat.stop_ids]).strip():
            name = chat.decode(ids[end : end + 1], special=True)
            raise UserError(f"an assistant turn goes on after {name}, at which sampling stops")
        return ids[: end + 1]


def length_of(trajectory: pb.Trajectory) -> int:
    """Returns how many tokens its longest sequence has."""
    return max(
        sum(len(s.token_ids) for s in sequence.segments) for sequence in trajectory.sequences
    )


def _without_prefill(messages: Messages) -> Messages:
    return messages[:-1] if messages[-1].get("prefix") else messages


def _extend(
    trajectory: pb.Trajectory, known: list[int], context: Context, reply: list[int]
) -> list[int]:
    """Adds a turn to the last sequence, whose tokens are `known`, or else to a new one."""
    if not known or context.token_ids[: len(known)] != known:
        trajectory.sequences.add()
        known = []
    segments = trajectory.sequences[-1].segments
    added = [media for media in context.media if media.start >= len(known)]
    for media in segments.add(token_ids=context.token_ids[len(known) :], media=added).media:
        media.start -= len(known)
    segments.add(token_ids=reply, sampled=pb.Sampled(given=True))
    return [*context.token_ids, *reply]
