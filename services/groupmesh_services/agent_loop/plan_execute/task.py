"""One task while it runs: its events, and its calls of the model."""

from collections.abc import Sequence
from typing import Any

from groupmesh.agents import Episode, Reply
from groupmesh.errors import UserError
from groupmesh.protocol.messages import Messages
from groupmesh.v1 import plans_pb2 as pb
from groupmesh.v1.events_pb2 import Event
from groupmesh_services.agent_loop.plan_execute.history import render_history
from groupmesh_services.agent_loop.plan_execute.prompts import Ask
from groupmesh_services.agent_loop.plan_execute.reflection import ReflectionCache
from groupmesh_services.agent_loop.plan_execute.task_log import TaskLog

CUT_OFF = "the reply was cut off at its limit of tokens"


class Over(Exception):
    """Ends the task."""

    def __init__(self, outcome: pb.TaskOutcome.ValueType, reason: str = "") -> None:
        super().__init__(reason)
        self.outcome = outcome


def task_text(messages: Messages) -> str:
    return "\n\n".join(message["content"] for message in messages)


class Task:
    def __init__(self, episode: Episode, cache: ReflectionCache) -> None:
        self.episode, self.cache, self.settings = episode, cache, episode.config.plan_execute
        self.events: list[Event] = []
        self.model_calls = self.prompt_tokens = self.sampled_tokens = self.cut_off_replies = 0

    @property
    def text(self) -> str:
        return task_text(self.episode.messages)

    @property
    def log(self) -> TaskLog:
        return TaskLog(self.events)

    def emit(self, **content: Any) -> None:
        self.events.append(event := Event(**content))
        self.episode.emit(event)

    def history(self, tool: str = "") -> str:
        budget = self.settings.history_tokens or self.episode.config.rollout.prompt_length // 2

        def count(text: str) -> int:
            if self.episode.config.engine.kind == "openai":  # A chat server keeps its tokenizer.
                return len(text.encode()) // 3
            return len(self.episode.tokenizer.encode(text, add_special_tokens=False, verbose=False))

        return render_history(self.text, self.log, budget, count, tool)

    async def ask(self, question: Ask, *, is_afterwards: bool = False) -> Reply:
        """A call after the task's end cannot change its reward, so it is not trained on."""
        if not is_afterwards:
            self._check_budgets()
        system, *shown, last = question.messages
        last = last | {"content": self.episode.escape(last["content"])}  # It quotes tools.
        messages = [system, *shown, last]
        if not self.episode.has_system_role:
            messages = [
                messages[1] | {"content": f"{system['content']}\n\n{messages[1]['content']}"},
                *messages[2:],
            ]
        reply = await self._bound(messages, question.schemas, train=not is_afterwards)
        self.model_calls += 1
        self.cut_off_replies += reply.cut_off
        self.prompt_tokens += reply.prompt_tokens
        self.sampled_tokens += reply.sampled_tokens
        return reply

    async def _bound(self, messages: Messages, schemas: Sequence[Any], train: bool) -> Reply:
        """A tool's schema may use what cannot be enforced, and the next schema then asks less."""
        for schema in schemas:
            try:
                return await self.episode.chat(messages, schema=schema, train=train)
            except UserError as error:
                if not str(error).startswith("schema: "):
                    raise
        most = self.episode.config.rollout.turn_length
        return await self.episode.chat(messages, max_tokens=most, train=train)

    def _check_budgets(self) -> None:
        if self.prompt_tokens + self.sampled_tokens >= self.settings.tokens:
            raise Over(pb.TASK_OUTCOME_OUT_OF_BUDGET, "no tokens left")
        if self.model_calls >= self.episode.config.rollout.max_turns:
            raise Over(pb.TASK_OUTCOME_OUT_OF_BUDGET, "no turns left")
