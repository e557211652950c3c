"""A host's place in a run, which it keeps by calling the coordinator."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc
from prometheus_client import Gauge

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.v1.training_pb2 import ClaimRunResponse, FinishRunRequest, KeepRunRequest
from groupmesh.v1.training_pb2_grpc import TrainingServiceStub

log = logging.getLogger(__name__)
STEP = Gauge("groupmesh_host_step", "Of each run that this trainer host has a place in", ["run"])
STARTS = Gauge("groupmesh_host_starts", "Of a run's trainer, since its last new step", ["run"])


@dataclass(frozen=True)
class Site:
    """A site holds what a host knows of the mesh."""

    coordinator: str
    gateway: str
    agent_loop: str
    reward: str
    local_address: str
    scratch: str | None


class Place:
    def __init__(
        self, stub: TrainingServiceStub, site: Site, host: str, claim: ClaimRunResponse
    ) -> None:
        self._stub, self.site, self.run, self.launch = stub, site, claim.run, claim.launch
        self.needs_engines = claim.own_engines
        self.config = Config.model_validate_json(claim.run.config_json)
        self._holder: dict[str, Any] = {"run": claim.run.name, "host": host, "launch": claim.launch}
        self._best_step = claim.run.step
        #: How often the trainer has started since its last new step.
        self.starts = 0

    @property
    def is_spent(self) -> bool:
        return self.starts > self.config.recovery.restarts + 1

    async def keep(self, **engines: Any) -> bool:
        """Returns whether the host still has its place."""
        try:
            step = (
                await rpc.call(self._stub.KeepRun, KeepRunRequest(**self._holder, **engines))
            ).step
        except grpc.aio.AioRpcError as error:
            if error.code() not in (grpc.StatusCode.ABORTED, grpc.StatusCode.NOT_FOUND):
                raise
            log.info("leaving %s: %s", self.run.name, error.details())
            return False
        STEP.labels(self.run.name).set(step)
        STARTS.labels(self.run.name).set(self.starts)
        if step > self._best_step:
            self._best_step, self.starts = step, 1
        return True

    async def leave(self) -> None:
        with suppress(grpc.aio.AioRpcError):
            await self._stub.KeepRun(KeepRunRequest(**self._holder, leave=True), timeout=1)

    async def give_up(self, error: str, user_error: bool = False) -> None:
        ending = FinishRunRequest(run=self.run.name, error=error, user_error=user_error)
        await rpc.call(self._stub.FinishRun, ending)
