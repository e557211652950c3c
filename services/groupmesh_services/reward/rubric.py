"""A config's reward: its terms, where each is scored, and their weighted sum."""

import asyncio
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from groupmesh import rpc
from groupmesh.config.rewards import JudgeOptions, RewardSettings, RewardTerm, Scoring
from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat
from groupmesh.models.files import locate_model
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.types_pb2 import Reward
from groupmesh_services.reward.judge import GatewayOracle, Judge, ServerOracle
from groupmesh_services.reward.pools import Backend, InProcess, ProcessPool, Remote
from groupmesh_services.reward.scorers.scorer import RunFacts


def combine(results: Sequence[tuple[RewardTerm, Reward]]) -> Reward:
    """Returns the weighted sum. One failed term fails it, as a partial sum would misrank."""
    total = Reward()
    for term, reward in results:
        if reward.HasField("error"):
            return Reward(error=f"{term.label}: {reward.error}")
        if reward.HasField("value"):
            total.value += term.weight * reward.value
            total.components[term.label] = reward.value
            total.components.update({f"{term.label}/{k}": v for k, v in reward.components.items()})
    if not total.HasField("value"):
        return Reward(error="no term of the reward applies to this row")
    return total if math.isfinite(total.value) else Reward(error=f"the reward is {total.value}")


class Rubric:
    def __init__(self, terms: Sequence[tuple[RewardTerm, Backend]], agent_term: RewardTerm) -> None:
        self._terms, self._agent_term = terms, agent_term

    @classmethod
    async def start(cls, config_json: str, gateway: str | None) -> "Rubric":
        """Starts every term's scorer, from a whole config or only its `reward` and `scoring`."""
        config = json.loads(config_json)
        settings = RewardSettings(
            **{key: config[key] for key in ("reward", "scoring") if key in config}
        )
        scored = [term for term in settings.reward if term.name != "agent"]
        given = next((t for t in settings.reward if t.name == "agent"), RewardTerm(name="agent"))
        rubric = cls([(t, _backend(t, settings.scoring, config, gateway)) for t in scored], given)
        try:
            await rpc.gather(backend.start() for _, backend in rubric._terms)
        except BaseException:
            await rubric.close()
            raise
        return rubric

    async def score(self, request: ScoreRequest) -> Reward:
        """Scores an episode that is in no group."""
        return (await self.score_group([request]))[0]

    async def score_group(self, group: Sequence[ScoreRequest]) -> list[Reward]:
        """Scores the episodes of one prompt. Those that came with an error keep it."""
        source = group[0].prompt.data_source
        sound = [request for request in group if not request.trajectory.reward.error]
        waits = [(t, backend.score(sound)) for t, backend in self._terms if t.applies_to(source)]
        try:
            results = [(term, iter([await wait for wait in each])) for term, each in waits]
        finally:
            for wait in itertools.chain.from_iterable(each for _, each in waits):
                wait.cancel()
        return [
            Reward(error=error)
            if (error := request.trajectory.reward.error)
            else combine([(term, next(rewards)) for term, rewards in results] + self._own(request))
            for request in group
        ]

    def _own(self, request: ScoreRequest) -> list[tuple[RewardTerm, Reward]]:
        """Returns the agent's own reward, which counts unasked. Naming the term weights it."""
        term, trajectory = self._agent_term, request.trajectory
        counts = trajectory.HasField("agent_reward") and term.applies_to(request.prompt.data_source)
        return [(term, Reward(value=trajectory.agent_reward))] if counts else []

    async def close(self) -> None:
        await asyncio.gather(*(backend.close() for _, backend in self._terms))


def _backend(
    term: RewardTerm, scoring: Scoring, config: dict[str, Any], gateway: str | None
) -> Backend:
    if term.name == "remote":
        return Remote(term.options["address"], scoring)
    if term.name != "judge":
        pool = ProcessPool if scoring.workers else InProcess
        steps = config.get("trainer", {}).get("steps", 0)
        return pool(
            term, scoring, RunFacts(steps, config.get("model"), config.get("model_revision"))
        )
    options = JudgeOptions(**term.options)
    if options.url and options.model:
        return Judge(
            options, ServerOracle(options.url, options.model, options.api_key), scoring.timeout
        )
    if options.address and options.model:
        chat, gateway = ChatFormat(locate_model(options.model, weights=False)), options.address
    elif gateway and "engine" in config and config["engine"]["kind"] != "openai":
        folder = locate_model(config["model"], config["model_revision"], weights=False)
        chat = ChatFormat(folder, config["chat_template"], None, config.get("chat_template_kwargs"))
    else:
        raise UserError(
            "reward: with no engine here, a judge needs options.model, and address or url"
        )
    return Judge(
        options, GatewayOracle(chat, gateway, options.model or config["model"]), scoring.timeout
    )
