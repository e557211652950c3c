"""A config's reward: its terms, where each is scored, and their weighted sum."""

import asyncio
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


def combine(results: Sequence[tuple[RewardTerm, Reward]]) -> Reward:
    """One failed term fails the whole, since a partial sum would rank the episode wrongly."""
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
        """From a whole config, or from only its `reward` and `scoring`."""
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
        source, trajectory = request.prompt.data_source, request.trajectory
        if trajectory.reward.error:
            return Reward(error=trajectory.reward.error)
        # What an agent gives always counts. Naming the term sets its weight.
        has_own = trajectory.HasField("agent_reward") and self._agent_term.applies_to(source)
        own = [(self._agent_term, Reward(value=trajectory.agent_reward))] if has_own else []
        waits = [(t, backend.score(request)) for t, backend in self._terms if t.applies_to(source)]
        try:
            return combine([(term, await wait) for term, wait in waits] + own)
        finally:
            for _, wait in waits:
                wait.cancel()

    async def close(self) -> None:
        await asyncio.gather(*(backend.close() for _, backend in self._terms))


def _backend(
    term: RewardTerm, scoring: Scoring, config: dict[str, Any], gateway: str | None
) -> Backend:
    if term.name == "remote":
        return Remote(term.options["address"], scoring)
    if term.name != "judge":
        pool = ProcessPool if scoring.workers else InProcess
        return pool(term, scoring, config.get("trainer", {}).get("steps", 0))
    options = JudgeOptions(**term.options)
    if options.url and options.model:
        return Judge(
            options, ServerOracle(options.url, options.model, options.api_key), scoring.timeout
        )
    if options.address and options.model:
        chat, gateway = ChatFormat(locate_model(options.model, weights=False)), options.address
    elif gateway and "model" in config and config.get("engine", {}).get("kind") != "openai":
        folder = locate_model(config["model"], config["model_revision"], weights=False)
        chat = ChatFormat(folder, config["chat_template"])
    else:
        raise UserError(
            "reward: with no engine here, a judge needs options.model, and address or url"
        )
    return Judge(
        options, GatewayOracle(chat, gateway, options.model or config["model"]), scoring.timeout
    )
