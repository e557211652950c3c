"""From messages to tokens, so that a conversation which only grows stays one sequence."""

import asyncio
import copy
import json
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from groupmesh.agents.reading import is_closed, read_reply
from groupmesh.agents.reasoning_budget import ReasoningBudget
from groupmesh.agents.record import Grammar, OutOfBudget, OverlongPrompt, Thread, TokenRecord
from groupmesh.agents.replies import Question, Reply
from groupmesh.agents.streaming import ReplyStream
from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat, Context
from groupmesh.models.reasoning import ENDING_TOKENS, Thinking, thinking_after
from groupmesh.protocol.messages import Messages
from groupmesh.tools.constraints import needs_grammar, reply_grammar
from groupmesh.tools.dialect import Dialect
from groupmesh.tools.parsing import CALL_OPENINGS


class UntrainedCallTooLong(UserError):
    """A call that is not trained on has no room. The episode's own budget is untouched."""


@dataclass(eq=False)
class _Conversation:
    thread: Thread
    tools: list[Any]
    # Copies, since the agent may change its own.
    messages: Messages = field(default_factory=list)
    # The replies that have reasoning, by their place among the messages.
    reasoned: dict[int, Reply] = field(default_factory=dict)
    closed: bool = False

    @property
    def last_called(self) -> str:
        calls = self.messages[-1].get("tool_calls")
        return calls[-1]["function"]["name"] if calls else ""

    def leads_to(self, question: Question) -> bool:
        if self.thread.is_broken or len(question.messages) <= len(self.messages):
            return False
        start = question.messages[: len(self.messages)]
        same = start == self.messages or all(map(self._holds, range(len(start)), start))
        return same and self.tools == list(question.tools)

    def _holds(self, place: int, given: dict[str, Any]) -> bool:
        """A message that keeps its reasoning apart matches with or without it, since most clients
        send none back. One from which an agent has cut it is rewritten history."""
        known = self.messages[place]
        if (reply := self.reasoned.get(place)) and "reasoning_content" in given:
            if given["reasoning_content"].strip() not in ("", reply.reasoning.strip()):
                return False
            known = known | {"content": reply.content}
        return given == known or _meaning(given) == _meaning(known)


class Conversations:
    def __init__(
        self,
        record: TokenRecord,
        chat: ChatFormat,
        dialect: Dialect,
        reasoning_length: int | None = None,
    ) -> None:
        self._reasoning_length = reasoning_length
        self._record, self._chat, self._dialect = record, chat, dialect
        self._known: list[_Conversation] = []

    async def answer(self, question: Question) -> Reply:
        if not question.train:
            return await self._answer_aside(question)
        chat, call_format = self._chat, self._dialect.format
        conversation, added, context = self._prepare(question)
        thinking, grammar, after_reasoning = self._thinking(question, context), None, None
        budget = self._reasoning_length
        if question.top_logprobs is not None:
            await asyncio.to_thread(lambda: chat.grammars.tokenizer)
        if needs_grammar(question.schema, question.tools, question.tool_choice):
            grammar = await asyncio.to_thread(self._grammar, question, thinking)
            if budget and thinking != "none":
                after_reasoning = await asyncio.to_thread(self._grammar, question, "none")
        if grammar or question.top_logprobs is not None:  # Another call may have gone on meanwhile.
            conversation, added, context = self._prepare(question)
        stream = None
        if question.stop or question.on_delta:
            opening = CALL_OPENINGS[call_format] if question.tools else None
            stream = ReplyStream(chat, thinking, question.stop, opening, question.on_delta).add
        thread, most, top = conversation.thread, question.max_tokens, question.top_logprobs or 0
        if budget and (thinking != "none" or not grammar):
            limited = ReasoningBudget(self._record, chat, thread, budget, thinking, stream, top)
            sample = await limited.sample(context, most, grammar, after_reasoning)
        else:
            sample = await self._record.sample(thread, context, most, stream, grammar, top)

        before = len(conversation.thread.request.token_ids) - len(sample.token_ids)
        reply = read_reply(chat, call_format, question, thinking, sample, before)
        if conversation not in self._known:
            self._known.append(conversation)
        conversation.messages += [*added, copy.deepcopy(reply.message)]
        conversation.closed = is_closed(sample, chat)
        if reply.content != reply.message["content"] or reply.reasoning:
            conversation.reasoned[len(conversation.messages) - 1] = reply
        return reply

    def count_tokens(self, question: Question) -> int:
        conversation, _, context = self._prepare(question)
        return len(conversation.thread.request.token_ids) + len(context.token_ids)

    async def _answer_aside(self, question: Question) -> Reply:
        aside = Conversations(
            self._record.aside(question.sampling), self._chat, self._dialect, self._reasoning_length
        )
        try:
            return await aside.answer(replace(question, train=True))
        except (OutOfBudget, OverlongPrompt):
            raise UntrainedCallTooLong(
                "an untrained call must fit in rollout.prompt_length and response_length together"
            ) from None

    def _prepare(self, question: Question) -> tuple[_Conversation, Messages, Context]:
        """Returns the conversation to go on with, and the messages and tokens that it gains."""
        chat = self._chat
        leading = (known for known in self._known if known.leads_to(question))
        found = max(leading, key=lambda k: (len(k.messages), not k.thread.busy), default=None)
        added = copy.deepcopy(question.messages[len(found.messages) if found else 0 :])
        shown = [
            m | {"content": chat.defused(m["content"])} if m["role"] == "tool" else m for m in added
        ]
        if not found:
            context = chat.context(*self._dialect.spell_out(shown, question.tools))
            return _Conversation(self._record.new_thread(), list(question.tools)), added, context
        if found.thread.busy:
            history = list(found.messages), dict(found.reasoned), found.closed
            found = _Conversation(self._record.fork(found.thread), found.tools, *history)
        shown = self._dialect.spell_out(shown)[0]
        context = chat.context_after(shown, closed=found.closed, called=found.last_called)
        return found, added, context

    def _thinking(self, question: Question, context: Context) -> Thinking:
        last = question.messages[-1]
        prefill = last["content"] if last.get("prefix") else ""
        ending = self._chat.decode(context.token_ids[-ENDING_TOKENS:], special=True)
        return thinking_after(ending, prefill, self._chat.reasons)

    def _grammar(self, question: Question, thinking: Thinking) -> Grammar:
        asked = question.schema, question.tools, question.tool_choice
        text = reply_grammar(self._chat, self._dialect.format, *asked, thinking)
        return Grammar(text, partial(self._chat.grammars.allows, text))


def _meaning(message: dict[str, Any]) -> Any:
    """Returns what is left after a framework has stored a message and written it out again."""
    calls = []
    for entry in message.get("tool_calls") or ():
        function = entry.get("function", entry)
        arguments = function.get("arguments")
        calls.append(
            (function["name"], json.loads(arguments) if isinstance(arguments, str) else arguments)
        )
    return message["role"], (message["content"] or "").strip(), calls
