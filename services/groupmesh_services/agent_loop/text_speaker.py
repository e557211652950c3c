"""An episode's model, when that is a chat server."""

import asyncio
from dataclasses import dataclass

from groupmesh.agents import Delta, ToolChoice
from groupmesh.agents.episode import Kit
from groupmesh.agents.replies import Question, Reply, as_message
from groupmesh.errors import UserError
from groupmesh.media.marks import marks_of
from groupmesh.media.urls import with_data_urls
from groupmesh.models.reasoning import split_reasoning
from groupmesh.protocol.seeds import derive_seed
from groupmesh.rpc.chat_server import ChatServer
from groupmesh.tools.parsing import ParsedCalls, parse_tool_calls
from groupmesh.v1.types_pb2 import Sampling, Trajectory


@dataclass(frozen=True)
class TextSpeaker:
    server: ChatServer
    kit: Kit
    sampling: Sampling
    seed: int
    trajectory: Trajectory

    async def answer(self, question: Question) -> Reply:
        if question.tool_choice != ToolChoice() or question.top_logprobs is not None:
            raise UserError("with a chat server, `chat` takes no tool_choice or top_logprobs")
        most, dialect = self.sampling.max_tokens, self.kit.dialect
        messages = dialect.spell_out(question.messages, question.tools)[0]
        if self.kit.intake and marks_of(messages):
            messages = await asyncio.to_thread(with_data_urls, messages, self.kit.intake.store)
        top_k = self.sampling.top_k if self.sampling.temperature else 0
        options = {
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            **({"top_k": top_k} if top_k else {}),
            "max_tokens": min(most, question.max_tokens or most),
            **({"stop": list(question.stop)} if question.stop else {}),
            "seed": derive_seed(self.seed, question.turn) % 2**31,
            **question.sampling,
        }
        completion = await self.server.complete(messages, question.schema, **options)
        text, parsed = completion.text, ParsedCalls([], "")
        if question.tools:
            parsed = parse_tool_calls(text, dialect.format)
        if question.train:
            self.trajectory.untracked_tokens += completion.sampled_tokens
        message = as_message(text, parsed, parsed.preamble, question.turn)
        counts = completion.prompt_tokens, completion.sampled_tokens
        reasoning, content = split_reasoning(message["content"], "possible")
        if question.on_delta:
            question.on_delta(Delta(reasoning or "", content))
        return Reply(text, message, parsed, completion.cut_off, *counts, content, reasoning or "")
