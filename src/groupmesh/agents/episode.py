"""What an agent is given: its task, the model and the tools."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from groupmesh.agents.conversations import Conversations
from groupmesh.agents.reading import text_of_sample
from groupmesh.agents.record import Generated, OutOfBudget, TokenRecord
from groupmesh.agents.replies import Question, Reply, Speaker
from groupmesh.agents.streaming import OnDelta
from groupmesh.config import Config
from groupmesh.config.algorithm import MAX_TOP_LOGPROBS
from groupmesh.errors import UserError
from groupmesh.media.intake import Intake, text_of
from groupmesh.models.chat import ChatFormat, Context
from groupmesh.models.reasoning import ENDING_TOKENS, thinking_after
from groupmesh.process import tracing
from groupmesh.protocol.messages import Messages, from_messages, to_messages, with_examples
from groupmesh.protocol.prompts import row_of
from groupmesh.tools.constraints import ToolChoice
from groupmesh.tools.dialect import Dialect
from groupmesh.tools.parsing import Malformed, ToolCall
from groupmesh.tools.tool import Scene
from groupmesh.tools.toolbox import OpenTools, Toolbox
from groupmesh.v1 import types_pb2 as pb
from groupmesh.v1.events_pb2 import TOOL_OUTCOME_OK, Event, ToolOutcome, ToolUse


@dataclass(frozen=True)
class Kit:
    """What all episodes under one config share."""

    config: Config
    # None with a chat server.
    chat: ChatFormat | None
    dialect: Dialect
    toolbox: Toolbox
    # None for a model that takes only text.
    intake: Intake | None = None


class Episode:
    """One attempt at one prompt. Built-in agents, too, use only its public names."""

    def __init__(
        self,
        kit: Kit,
        prompt: pb.Prompt,
        trajectory: pb.Trajectory,
        speaker: Speaker,
        record: TokenRecord | None,
        traceparent: str,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        #: The prompt. The list is the agent's to extend.
        self.messages: Messages = from_messages(prompt.messages)
        #: The row's columns, with `prompt` and `ground_truth`. Keep the answer from the model.
        self.row: dict[str, Any] = row_of(prompt) | {"prompt": from_messages(prompt.messages)}
        #: Set it if scorers should judge something other than the last reply.
        self.answer: str | None = None
        #: Set it to give a reward from here. It is added to the config's.
        self.reward: float | None = None
        #: JSON values for scorers, which find them in `extra_info`.
        self.info: dict[str, Any] = {}
        #: The run's config, with the keys of docs/config.md. Episodes share it, so only read it.
        self.config = kit.config
        #: The row as it was sent, with its `id`. A group's episodes share it, so only read it.
        self.prompt = prompt
        self._kit, self._trajectory = kit, trajectory
        self._speaker, self._record, self._on_event = speaker, record, on_event
        self._traceparent = traceparent
        self._started = time.monotonic()
        self._last: tuple[Messages, Reply] | None = None
        self._examples = self._untrained_calls = 0

    @property
    def tokenizer(self) -> Any:
        return self._tokens()[0].tokenizer

    @property
    def has_system_role(self) -> bool:
        """This is false if the chat template was found to drop or refuse a system message."""
        return self._kit.dialect.instructor == "system"

    def add_examples(self, examples: Messages) -> None:
        """Puts messages ahead of the prompt, after its system message. Scorers do not see them."""
        self.messages = with_examples(self.messages, examples)
        self._examples += len(examples)

    def escape(self, text: str) -> str:
        """Breaks each special token in a text that is to be quoted, so that none ends a turn."""
        return self._kit.chat.defused(text) if self._kit.chat else text

    def encode(
        self, messages: Messages, *, tools: Sequence[Any] = (), after_reply: bool = False
    ) -> list[int]:
        """Returns the ids of a prompt for `generate`, or of messages that follow a whole reply."""
        chat = self._tokens()[0]
        if after_reply:
            return chat.continuation(messages, closed=True)
        return chat.encode(messages, tools)

    def emit(self, event: Event) -> None:
        """Records an event with its time, and sends it to a caller that follows the episode."""
        event.at_seconds = time.monotonic() - self._started
        self._trajectory.events.append(event)
        if self._on_event:
            self._on_event(event)

    async def chat(
        self,
        messages: Messages | None = None,
        *,
        tools: Sequence[Any] = (),
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        schema: dict[str, Any] | None = None,
        tool_choice: ToolChoice | None = None,
        top_logprobs: int | None = None,
        on_delta: OnDelta | None = None,
        train: bool = True,
        sampling: dict[str, Any] | None = None,
    ) -> Reply:
        """Returns the model's reply to `messages`, by default this episode's own.

        Messages that extend an earlier call and its reply continue that sequence. Any others start
        a new one. A message's content may be a list of parts, among them Pillow images.
        `schema`, `tool_choice` and strict tools constrain the sampling.

        Without `train`, the call is no part of the episode, and `sampling` may set its
        `temperature`, `top_p`, `top_k` and `seed`.
        """
        if sampling and train:
            raise ValueError("the run sets how a call is sampled, unless it has train=False")
        if max_tokens is not None and max_tokens < 1:
            raise ValueError("max_tokens must be at least 1")
        if not 0 <= (top_logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise ValueError(f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}")
        messages = await self._with_marks(messages)
        self._untrained_calls += not train
        with self._turn(max_tokens) if train else nullcontext(max_tokens) as most:
            question = Question(
                messages,
                tools,
                most,
                schema,
                self._trajectory.turns + self._untrained_calls,
                [stop] if isinstance(stop, str) else stop,
                tool_choice or ToolChoice(),
                top_logprobs,
                on_delta,
                train,
                sampling or {},
            )
            reply = await self._speaker.answer(question)
        if train:
            self._last = messages, reply
            self._ended(reply.text, reply.cut_off)
        return reply

    async def count_tokens(
        self, messages: Messages | None = None, *, tools: Sequence[Any] = ()
    ) -> int:
        """Returns the length of the prompt that `chat` would sample from."""
        if not isinstance(self._speaker, Conversations):
            raise UserError("a chat server does not say how many tokens a prompt has")
        return self._speaker.count_tokens(Question(await self._with_marks(messages), tools))

    async def generate(
        self, token_ids: Sequence[int], *, max_tokens: int | None = None
    ) -> Generated:
        """Does what `chat` does, with token ids.

        Those that extend an earlier call continue its sequence.
        """
        chat, record = self._tokens()
        ids = [int(token) for token in token_ids]
        with self._turn(max_tokens) as most:
            thread = record.thread_of(ids)
            added = Context(ids[len(thread.request.token_ids) :])
            sample = await record.sample(thread, added, most)
        self._last = None
        ending = chat.decode(ids[-ENDING_TOKENS:], special=True)
        thinking = thinking_after(ending, "", chat.reasons)
        self._ended(text_of_sample(chat, sample, thinking), sample.cut_off)
        return sample

    @asynccontextmanager
    async def tools(self) -> AsyncIterator["Tools"]:
        """Returns the config's tools.

        What environments say as they reset is added to the last message.
        """
        scene = Scene(self.row, self._kit.intake)
        over: BaseException | None = None
        async with self._kit.toolbox.open(scene) as opened:
            asked = self.messages[-2 if self.messages[-1].get("prefix") else -1]
            asked["content"] += "".join(f"\n\n{o}" for o in scene.observations)
            try:
                yield Tools(self, opened)
            except (OutOfBudget, asyncio.CancelledError) as error:
                over = error  # Such an episode is still scored, so environments are still asked.
        if scene.rewards:
            self.reward = (self.reward or 0.0) + sum(scene.rewards)
        if over:
            raise over

    async def _with_marks(self, messages: Messages | None) -> Messages:
        """Returns the messages with text for each list of parts, whose images it stores."""
        messages = list(self.messages if messages is None else messages)
        for index, message in enumerate(messages):
            if isinstance(parts := message["content"], list):
                try:
                    text = await asyncio.to_thread(text_of, parts, self._kit.intake)
                except ValueError as error:
                    raise UserError(str(error)) from None
                messages[index] = message | {"content": text}
        return messages

    def _tokens(self) -> tuple[ChatFormat, TokenRecord]:
        if not self._kit.chat or not self._record:
            raise UserError("this agent works with tokens, and a chat server has only text")
        return self._kit.chat, self._record

    @contextmanager
    def _turn(self, max_tokens: int | None) -> Iterator[int | None]:
        rollout, trajectory = self.config.rollout, self._trajectory
        if max_tokens is not None and max_tokens < 1:
            raise ValueError("max_tokens must be at least 1")
        started = time.monotonic()
        trajectory.turns += 1
        try:
            if trajectory.turns > rollout.max_turns:
                raise OutOfBudget(pb.FINISH_REASON_TURNS)
            yield min(filter(None, (max_tokens, rollout.turn_length)), default=None)
        except BaseException as error:
            trajectory.turns -= 1
            if isinstance(error, OutOfBudget):
                trajectory.stop_reason = error.reason
            raise
        finally:
            trajectory.generation_seconds += time.monotonic() - started

    def _ended(self, text: str, cut_off: bool) -> None:
        self._trajectory.response = text
        self._trajectory.stop_reason = pb.FINISH_REASON_LENGTH if cut_off else pb.FINISH_REASON_STOP

    def _is_one_conversation(self) -> bool:
        """Tells if the row's prompt, and then what `_finish` writes down, is the whole episode."""
        if not self._last or (self.answer is not None and not self._trajectory.messages):
            return False
        asked, prompt = self._last[0], self.row["prompt"]
        start = int(prompt[0]["role"] == "system") if prompt else 0
        own = asked[:start] + asked[start + self._examples :]
        between = max(len(self._trajectory.messages) - 1, 0)
        return bool(own[: len(prompt)] == prompt and len(own) == len(prompt) + between)

    def _finish(self) -> None:
        """Writes down what scorers need."""
        trajectory = self._trajectory
        trajectory.seconds = time.monotonic() - self._started
        if self.answer is not None:
            trajectory.response = str(self.answer).encode(errors="replace").decode()
        if self.reward is not None:
            trajectory.agent_reward = float(self.reward)
        if self.info:
            trajectory.info_json = json.dumps(self.info, default=str)
        if self._last and (trajectory.turns > 1 or trajectory.events):
            asked, reply = self._last
            is_own = asked[: len(self.messages)] == self.messages[: len(asked)]
            start = len(self.prompt.messages) + self._examples if is_own else len(asked)
            trajectory.messages.extend(to_messages([*asked[start:], reply.message]))
        trajectory.rewritten = not self._is_one_conversation()
        thread = self._record.latest if self._record else None
        has_turns = thread and thread.sequence and len(thread.sequence.segments) > 2
        if self._kit.chat and thread and has_turns and trajectory.turns > 1:
            trajectory.transcript = self._kit.chat.decode(
                thread.request.token_ids[thread.prompt_length :]
            )


class Tools:
    """A call never raises. What went wrong is its output, and an event of the episode."""

    def __init__(self, episode: Episode, opened: OpenTools) -> None:
        self._episode, self._opened = episode, opened
        #: For `chat`.
        self.schemas = episode._kit.toolbox.schemas

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolUse:
        return (await self._together([ToolCall(name, arguments)]))[0]

    def coerce(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Reads as JSON each text that the tool's schema refuses as text, such as a number."""
        return self._episode._kit.toolbox.typed(ToolCall(name, arguments)).arguments

    async def answer(self, reply: Reply) -> Messages:
        """Runs a reply's calls together, and returns a `tool` message for each."""
        kit, attempts = self._episode._kit, reply.parsed.attempts
        if kit.dialect.format == "qwen_xml":
            attempts = [kit.toolbox.typed(a) if isinstance(a, ToolCall) else a for a in attempts]
        entries = reply.message.get("tool_calls") or [{"id": "call00000"}] * len(attempts)
        return [
            {"role": "tool", "tool_call_id": entry["id"], "name": use.name, "content": use.output}
            for entry, use in zip(entries, await self._together(attempts), strict=True)
        ]

    async def _together(self, attempts: Sequence[ToolCall | Malformed]) -> list[ToolUse]:
        started = time.monotonic()
        try:
            uses = await asyncio.gather(*(self._use(a, n) for n, a in enumerate(attempts)))
        finally:
            self._episode._trajectory.tool_seconds += time.monotonic() - started
        for use in uses:
            self._episode.emit(Event(tool_use=use))
        return uses

    async def _use(self, attempt: ToolCall | Malformed, position: int) -> ToolUse:
        # Only a known name, since what the model wrote stays out of spans.
        name = getattr(attempt, "name", "")
        name = name if name in self._episode._kit.toolbox.specs else "unknown"
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        with tracing.span(f"execute_tool {name}", self._episode._traceparent, attributes) as span:
            use = await self._opened.use(attempt, position)
            if use.outcome != TOOL_OUTCOME_OK:
                span.fail(ToolOutcome.Name(use.outcome))
            return use
