"""One caller's view of the shared trainer. Its own token goes with each call, and decides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from groupmesh import rpc
from groupmesh.server.statuses import Refusal, require
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh.v1.adapters_pb2_grpc import AdapterServiceStub

_PATH = re.compile(r"tinker://([a-z0-9-]{1,63})/((sampler_)?weights/[^/]+)")


def checkpoint_id(state: pb.SavedState) -> str:
    """A run's own checkpoints have no label, and go by their steps."""
    kind = "weights" if state.has_optimizer else "sampler_weights"
    return f"{kind}/{state.label or state.policy.step}"


def path_of(state: pb.SavedState) -> str:
    return f"tinker://{state.name.split('/')[3]}/{checkpoint_id(state)}"


@dataclass(frozen=True)
class Client:
    trainer: AdapterServiceStub
    team: str
    token: str
    traceparent: str

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (*rpc.bearer(self.token), *rpc.trace_metadata(self.traceparent))

    def adapter(self, model_id: str) -> str:
        return f"{self.team}/adapters/{model_id}"

    async def call(self, method: str, request: Any) -> Any:
        send = partial(getattr(self.trainer, method), request, metadata=self.metadata)
        return await rpc.outlast_outage(send, busy_too=True)

    async def verb(self, method: str, model_id: str, sequence: int, request: Any) -> Any:
        request.adapter, request.sequence = self.adapter(model_id), sequence
        try:
            return await self.call(method, request)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND:
                raise
        raise await self.loss_of(model_id, "the trainer has restarted, or its session has ended")

    async def loss_of(self, model_id: str, cause: str) -> Refusal:
        """Returns the error for a model that cannot go on, which names its last saved state."""
        kept = [state for state in await self.states(model_id) if state.has_optimizer]
        advice = "It has no saved state, so begin again"
        if kept:
            advice = (
                f"Its last saved state is {path_of(kept[-1])}, of step {kept[-1].policy.step}. "
                "Go on with create_training_client_from_state_with_optimizer"
            )
        return Refusal(grpc.StatusCode.NOT_FOUND, f"model {model_id} is lost: {cause}. {advice}")

    async def states(self, run_id: str) -> Sequence[pb.SavedState]:
        request = pb.ListStatesRequest(name=f"{self.team}/runs/{run_id}")
        states: Sequence[pb.SavedState] = (await self.call("ListStates", request)).states
        return states

    async def state(self, path: str) -> pb.SavedState:
        require(match := _PATH.fullmatch(path), f"{path!r:.200} is not tinker://MODEL/weights/NAME")
        assert match
        for state in reversed(await self.states(match[1])):
            if checkpoint_id(state) == match[2]:
                return state
        raise Refusal(grpc.StatusCode.NOT_FOUND, f"the team has no {path:.300}")
