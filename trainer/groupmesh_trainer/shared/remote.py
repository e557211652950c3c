"""A run's learner whose weights are in the shared trainer."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import torch

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.config.algorithm import Algorithm
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.process import tracing
from groupmesh.runs.checkpoints import Checkpoint
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh.v1.adapters_pb2_grpc import AdapterServiceStub
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.algorithms import Totals
from groupmesh_trainer.data.sample import Column, Sample
from groupmesh_trainer.loop.link import Link
from groupmesh_trainer.loop.steps import Steps
from groupmesh_trainer.objective import Metrics
from groupmesh_trainer.shared.wire import to_message

_REQUEST_BYTES, _REQUEST_SAMPLES, _KEEP_SECONDS = 2**23, 2**14, 60


class AdapterLost(Exception):
    """The shared trainer has restarted, so the run goes on from its last checkpoint."""


class _Saving:
    def __init__(self) -> None:
        self.running: Future[Any] | None = None

    def check(self) -> bool:
        if self.running and self.running.done():
            self.wait()
        return self.running is None

    def wait(self) -> None:
        running, self.running = self.running, None
        if running:
            _result(running)


class RemoteLearner(Steps):
    saver: _Saving

    def __init__(
        self,
        config: Config,
        dtype: str,
        stub: AdapterServiceStub,
        link: Link,
        is_told_to_stop: Callable[[], bool],
    ) -> None:
        self.config, self.dtype, self.saver = config, dtype, _Saving()
        self._is_told_to_stop = is_told_to_stop
        self._stub, self._link, self._sequence = stub, link, 0
        self._name = f"{link.run.partition('/runs/')[0]}/adapters/run-{secrets.token_hex(12)}"
        self._weights: torch.Tensor | None = None
        self._kept_at = time.monotonic()

    def forward(
        self,
        samples: Sequence[Sample],
        *,
        reference: bool = False,
        greedy: bool = False,
        critic: bool = False,
    ) -> list[Column]:
        columns: list[Column] = []
        for part in _parts(samples):
            request = pb.ForwardRequest(
                samples=part, reference=reference, greedy=greedy, critic=critic
            )
            columns += [list(c.values) for c in _result(self._send("Forward", request)).logprobs]
        return columns

    def forward_backward(
        self,
        samples: Sequence[Sample],
        algorithm: Algorithm,
        totals: Totals,
        *,
        critic: bool = False,
    ) -> Metrics:
        """The trainer derives the same `algorithm` from the run's config."""
        metrics, loss = (
            Metrics(),
            pb.RunLoss(tokens=int(totals.tokens), sequences=int(totals.sequences)),
        )
        for part in _parts(samples):
            request = pb.ForwardBackwardRequest(samples=part, run_loss=loss, critic=critic)
            response = _result(self._send("ForwardBackward", request))
            for name, total in sorted(response.metrics.items()):
                metrics.add(name, total, response.metric_weights[name])
        return metrics.of_one_call(critic)

    def optim_step(self, learning_rate: float, *, critic: bool = False) -> float:
        request = pb.OptimStepRequest(learning_rate=learning_rate, critic=critic)
        response = _result(self._send("OptimStep", request))
        self._weights = torch.tensor(response.weights[:])
        return float(response.grad_norm)

    def some_weights(self) -> torch.Tensor:
        return self._create() if self._weights is None else self._weights

    def restore(self, checkpoint: Checkpoint) -> None:
        self._create(f"{self._link.run}/checkpoints/{checkpoint.folder.name}")
        self.step = checkpoint.step

    def publish(self, folder: Path, version: PolicyVersion) -> PolicyVersion:
        request = pb.SaveStateRequest(version=self.with_probe(version))
        policy: PolicyVersion = _result(self._send("SaveState", request)).state.policy
        return policy

    def save(self, folder: Path, version: PolicyVersion, passed_over: Sequence[int] = ()) -> None:
        self.saver.wait()
        request = pb.SaveStateRequest(version=version, with_optimizer=True, passed_over=passed_over)
        self.saver.running = self._send("SaveState", request)

    def offload(self) -> None:
        """Does nothing: the shared trainer moves idle adapters itself."""

    def should_stop(self) -> bool:
        if time.monotonic() - self._kept_at > _KEEP_SECONDS:
            self._kept_at = time.monotonic()
            self._keep(drop=False)
        return self._is_told_to_stop()

    def close(self) -> None:
        with suppress(grpc.aio.AioRpcError):
            self._keep(drop=True).result()

    def _keep(self, drop: bool) -> Future[Any]:
        async def call() -> None:
            await self._stub.KeepAdapters(
                pb.KeepAdaptersRequest(prefix=self._name, drop=drop), timeout=5
            )

        return self._link.start(call())

    def _create(self, state: str = "") -> torch.Tensor:
        request = pb.CreateAdapterRequest(name=self._name, run=self._link.run, state=state)
        request.with_optimizer = bool(state)
        response = _result(self._link.start(rpc.call(self._stub.CreateAdapter, request)))
        self._weights = torch.tensor(response.weights[:])
        return self._weights

    def _send(self, verb: str, request: Any) -> Future[Any]:
        self.some_weights()
        self._sequence += 1
        request.adapter, request.sequence = self._name, self._sequence
        metadata = rpc.trace_metadata(tracing.current_traceparent.get())
        call = partial(getattr(self._stub, verb), request, metadata=metadata)
        return self._link.start(rpc.outlast_outage(call, busy_too=True))


def _parts(samples: Sequence[Sample]) -> Iterator[list[pb.TrainingSample]]:
    part: list[pb.TrainingSample] = []
    size = 0
    for message in map(to_message, samples):
        part.append(message)
        if (size := size + message.ByteSize()) > _REQUEST_BYTES or len(part) == _REQUEST_SAMPLES:
            yield part
            part, size = [], 0
    if part:
        yield part


def _result(call: Future[Any]) -> Any:
    try:
        return call.result()
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.NOT_FOUND:
            raise AdapterLost(error.details()) from None
        kind = UserError if error.code() == grpc.StatusCode.INVALID_ARGUMENT else GroupmeshError
        raise kind(f"the shared trainer: {error.details()}") from None
