"""An episode's model, when that is a chat server."""

from dataclasses import dataclass

from groupmesh.agents.conversations import Question, Reply, as_message
from groupmesh.chat_server import ChatServer
from groupmesh.seeds import derive_seed
from groupmesh.tools.dialect import Dialect
from groupmesh.tools.parsing import ParsedCalls, parse_tool_calls
from groupmesh.v1.types_pb2 import Sampling, Trajectory


@dataclass(frozen=True)
class TextSpeaker:
    server: ChatServer
    dialect: Dialect
    sampling: Sampling
    seed: int
    trajectory: Trajectory

    async def answer(self, question: Question) -> Reply:
        most = self.sampling.max_tokens
        completion = await self.server.complete(
            self.dialect.spell_out(question.messages, question.tools)[0],
            question.schema,
            temperature=self.sampling.temperature,
            top_p=self.sampling.top_p,
            max_tokens=min(most, question.max_tokens or most),
            **({"stop": list(question.stop)} if question.stop else {}),
            seed=derive_seed(self.seed, question.turn) % 2**31,
        )
        text, parsed = completion.text, ParsedCalls([], "")
        if question.tools:
            parsed = parse_tool_calls(text, self.dialect.format)
        self.trajectory.untracked_tokens += completion.sampled_tokens
        message = as_message(text, parsed, parsed.preamble, question.turn)
        counts = completion.prompt_tokens, completion.sampled_tokens
        return Reply(text, message, parsed, completion.cut_off, *counts)
