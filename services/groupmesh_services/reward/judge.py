"""The `judge` scorer: asks a language model through a gateway, and reads its verdict."""

import asyncio
import re
from collections.abc import Mapping

from groupmesh import rpc
from groupmesh.config.rewards import JudgeOptions
from groupmesh.models.chat import ChatFormat
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.types_pb2 import Reward, Sampling
from groupmesh_services.reward.scorers.scorer import after_thinking, ground_truth


def question(template: str, request: ScoreRequest) -> str:
    """In one pass, so that a response which holds `{ground_truth}` is not given the answer."""
    truth = ground_truth(request)
    fields = {
        "prompt": request.prompt.messages[-1].content if request.prompt.messages else "",
        "response": request.trajectory.response,
        "ground_truth": truth if isinstance(truth, str) else request.prompt.ground_truth_json,
    }
    return re.sub(r"\{(prompt|response|ground_truth)\}", lambda match: fields[match[1]], template)


def verdict(reply: str, choices: Mapping[str, float]) -> Reward:
    names = sorted(choices, key=len, reverse=True)
    pattern = "|".join(rf"(?<!\w)({re.escape(name)})(?!\w)" for name in names)
    if not (found := list(re.finditer(pattern, after_thinking(reply), re.IGNORECASE))):
        return Reward(error=f"the judge named none of {', '.join(choices)}: {reply!r:.200}")
    return Reward(value=choices[names[(found[-1].lastindex or 1) - 1]])


class Judge:
    """Greedy, and with the base model, so that training cannot change the judge."""

    def __init__(
        self, options: JudgeOptions, chat: ChatFormat, address: str, timeout: float
    ) -> None:
        self._options, self._chat, self._timeout = options, chat, timeout
        self._channel = rpc.connect(address)
        self._gateway = GenerationServiceStub(self._channel)

    async def start(self) -> None:
        """The gateway may start later."""

    def score(self, request: ScoreRequest) -> asyncio.Future[Reward]:
        return asyncio.ensure_future(self._ask(request))

    async def close(self) -> None:
        await self._channel.close()

    async def _ask(self, request: ScoreRequest) -> Reward:
        try:
            text = question(self._options.prompt, request)
            generate = GenerateRequest(
                token_ids=self._chat.encode([{"role": "user", "content": text}]),
                sampling=Sampling(temperature=0, top_p=1, max_tokens=self._options.max_tokens),
                stop_token_ids=self._chat.stop_ids,
            )
            async with asyncio.timeout(self._timeout):
                chunks = await rpc.collect(self._gateway.Generate, generate)
        except TimeoutError:
            return Reward(error=f"no verdict within scoring.timeout ({self._timeout:g} s)")
        except Exception as error:
            return Reward(error=rpc.reason_for(error))
        reply = self._chat.decode([token for chunk in chunks for token in chunk.token_ids])
        return verdict(reply, self._options.choices)
