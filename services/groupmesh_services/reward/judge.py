"""The `judge` scorer: asks a language model greedily, and reads its verdict."""

import asyncio
import re
from collections.abc import Mapping, Sequence

from groupmesh import rpc
from groupmesh.config.rewards import JudgeOptions
from groupmesh.media.marks import shortened
from groupmesh.models.chat import ChatFormat
from groupmesh.protocol.messages import Messages
from groupmesh.protocol.prompts import ground_truth, last_message
from groupmesh.rpc.chat_server import ChatServer, ChatServerError
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.types_pb2 import Reward, Sampling
from groupmesh_services.reward.scorers.scorer import after_thinking


def question(template: str, request: ScoreRequest) -> str:
    """Fills in the template in one pass, so that a response which holds `{ground_truth}` is not
    given the answer."""
    truth = ground_truth(request.prompt)
    fields = {
        "prompt": last_message(request.prompt),
        "response": request.trajectory.response,
        "ground_truth": truth if isinstance(truth, str) else request.prompt.ground_truth_json,
    }
    text = re.sub(r"\{(prompt|response|ground_truth)\}", lambda match: fields[match[1]], template)
    return shortened(text)


def verdict(reply: str, choices: Mapping[str, float]) -> Reward:
    names = sorted(choices, key=len, reverse=True)
    pattern = "|".join(rf"(?<!\w)({re.escape(name)})(?!\w)" for name in names)
    if not (found := list(re.finditer(pattern, after_thinking(reply), re.IGNORECASE))):
        return Reward(error=f"the judge named none of {', '.join(choices)}: {reply!r:.200}")
    return Reward(value=choices[names[(found[-1].lastindex or 1) - 1]])


class GatewayOracle:
    """The base model, so that training cannot change the judge."""

    def __init__(self, chat: ChatFormat, address: str, model: str) -> None:
        self._chat, self._model, self._channel = chat, model, rpc.connect(address)
        self._gateway = GenerationServiceStub(self._channel)

    async def ask(self, messages: Messages, max_tokens: int) -> str:
        request = GenerateRequest(
            token_ids=self._chat.encode(messages),
            sampling=Sampling(temperature=0, top_p=1, max_tokens=max_tokens),
            stop_token_ids=self._chat.stop_ids,
            model=self._model,
        )
        chunks = await rpc.collect(self._gateway.Generate, request, busy_too=True)
        return self._chat.decode_reply([token for chunk in chunks for token in chunk.token_ids])

    async def close(self) -> None:
        await self._channel.close()


class ServerOracle(ChatServer):
    async def ask(self, messages: Messages, max_tokens: int) -> str:
        reply = await self.complete(messages, temperature=0, max_tokens=max_tokens)
        if reply.cut_off and not reply.text:  # Reasoning counts, though it is not in the text.
            raise ChatServerError(f"the judge used all of max_tokens ({max_tokens}) on reasoning")
        return reply.text


class Judge:
    def __init__(
        self, options: JudgeOptions, oracle: GatewayOracle | ServerOracle, timeout: float
    ) -> None:
        self._options, self._oracle, self._timeout = options, oracle, timeout

    async def start(self) -> None:
        """Does not wait for the judge's server, which may start later."""

    def score(self, group: Sequence[ScoreRequest]) -> list[asyncio.Future[Reward]]:
        return [asyncio.ensure_future(self._ask(request)) for request in group]

    async def close(self) -> None:
        await self._oracle.close()

    async def _ask(self, request: ScoreRequest) -> Reward:
        try:
            messages = [{"role": "user", "content": question(self._options.prompt, request)}]
            async with asyncio.timeout(self._timeout):
                reply = await self._oracle.ask(messages, self._options.max_tokens)
        except TimeoutError:
            return Reward(error=f"no verdict within scoring.timeout ({self._timeout:g} s)")
        except Exception as error:
            return Reward(error=rpc.reason_for(error))
        return verdict(reply, self._options.choices)
