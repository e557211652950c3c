"""Tries the reference answers once if no episode earns anything, for the diagnosis to read."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path

import grpc

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.doctor.reference_answers import reference_metrics, reference_requests
from groupmesh.runs.evaluation import score_all
from groupmesh.v1.reward_pb2_grpc import RewardServiceStub
from groupmesh_trainer.loop.link import Link

log = logging.getLogger(__name__)
_DEADLINE_SECONDS = 10


class ReferenceAnswers:
    def __init__(self, config: Config, rows: Path, reward: str, link: Link) -> None:
        self._config, self._rows, self._reward, self._link = config, rows, reward, link
        self._has_earned = not config.data.check_reward
        self._found: dict[str, float] | None = None

    def metrics_for(self, step: Mapping[str, float]) -> dict[str, float]:
        """Returns what to add to a step's metrics, until a step has earned something."""
        is_flat = step["groups_all_wrong"] == self._config.rollout.prompts_per_step
        self._has_earned = self._has_earned or not is_flat
        if self._has_earned:
            return {}
        if self._found is None:
            self._found = self._link.start(self._score()).result()
        return self._found

    async def _score(self) -> dict[str, float]:
        if not (requests := reference_requests(self._config, self._rows, self._link.run)):
            return {}
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS), rpc.connect(self._reward) as channel:
                return reference_metrics(await score_all(RewardServiceStub(channel), requests))
        except (TimeoutError, grpc.aio.AioRpcError) as error:
            log.info("the reference answers could not be scored: %r", error)
            return {}
