"""A tenant is an adapter in the shared trainer, with whose it is and how far its requests are."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import grpc
import torch

from groupmesh.config import Config
from groupmesh.server.statuses import Refusal, require
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh_trainer.algorithms import Totals
from groupmesh_trainer.algorithms.sums import SumLoss
from groupmesh_trainer.data.sample import Column, Sample
from groupmesh_trainer.loop.update import with_defaults
from groupmesh_trainer.objective import Metrics, check_columns
from groupmesh_trainer.shared.adapter import SharedAdapter, sum_of
from groupmesh_trainer.shared.base import Base
from groupmesh_trainer.shared.device import Device
from groupmesh_trainer.shared.sequence import Sequencer
from groupmesh_trainer.shared.wire import to_sample

T = TypeVar("T")
_MOST_SAMPLES = 2**16


@dataclass(eq=False)
class Tenant:
    name: str
    #: Where its states go.
    run: str
    #: True if a trainer host drives it, for that run.
    has_loop: bool
    config: Config
    base: Base
    device: Device
    adapter: SharedAdapter = field(init=False)
    #: Its optimizer steps, with those of the state that it began from.
    steps: int = 0
    used_at: float = field(default_factory=time.monotonic)
    kept_at: float = field(default_factory=time.monotonic)
    requests: Sequencer = field(default_factory=Sequencer)
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)
    _has_lost_gradient: bool = False

    @property
    def team(self) -> str:
        return self.name.partition("/adapters/")[0]

    async def compute(self, work: Callable[[], T], samples: Sequence[Sample] = ()) -> T:
        tokens = sum(len(b.prompt) + len(b.tokens) - 1 for s in samples for b in s.branches)
        try:
            return await self.device.run(self.team, work, tokens)
        finally:
            self.used_at = time.monotonic()

    async def some_weights(self) -> list[float]:
        return (await self.compute(self.adapter.some_weights)).tolist() if self.has_loop else []

    async def forward(self, request: pb.ForwardRequest) -> pb.ForwardResponse:
        self._check_critic(request.critic)
        loss = SumLoss.of(request.loss.name, request.loss.options) if request.loss.name else None
        flags = {name: getattr(request, name) for name in ("reference", "greedy", "critic")}
        response = pb.ForwardResponse(metrics={"loss": 0} if loss else {})
        for piece in await asyncio.to_thread(self._pieces, request.samples, loss):
            columns = await self.compute(partial(self.adapter.forward, piece, **flags), piece)
            response.logprobs.extend(_messages(columns))
            if loss:
                flat = torch.tensor([value for column in columns for value in column])
                response.metrics["loss"] += float(sum_of(loss, piece, flat))
        return response

    async def forward_backward(
        self, request: pb.ForwardBackwardRequest
    ) -> pb.ForwardBackwardResponse:
        try:
            self._check_critic(request.critic)
            require(request.samples, "there are no samples")
            return await (self._run_loss if request.HasField("run_loss") else self._sum)(request)
        except Exception:
            # A client sends the step before it hears of this, and would train on a part.
            self.adapter.discard_gradient()
            self._has_lost_gradient = True
            raise

    async def optim_step(self, request: pb.OptimStepRequest) -> pb.OptimStepResponse:
        has_lost, self._has_lost_gradient = self._has_lost_gradient, False
        adam = request.adam if request.HasField("adam") else None
        try:
            if has_lost:
                reason = "a forward_backward before this step failed, so its gradient is discarded"
                raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, reason)
            self._check_critic(request.critic)
            _check_step(request.learning_rate, adam)
            has_gradient = self.adapter.models[request.critic][1].is_accumulating
            require(has_gradient, "there is no gradient: call forward_backward first")
        except Refusal:
            self.adapter.discard_gradient()
            raise
        step = partial(self.adapter.step, request.learning_rate, request.critic, adam)
        self.steps += math.isfinite(norm := await self.compute(step))
        return pb.OptimStepResponse(grad_norm=norm, weights=await self.some_weights())

    async def _sum(self, request: pb.ForwardBackwardRequest) -> pb.ForwardBackwardResponse:
        require(not request.critic, "a critic takes only run_loss")
        loss = SumLoss.of(request.loss.name, request.loss.options)
        response = pb.ForwardBackwardResponse(metrics={"loss": 0})
        for piece in await asyncio.to_thread(self._pieces, request.samples, loss):
            columns, total = await self.compute(partial(self.adapter.add_sum, piece, loss), piece)
            response.logprobs.extend(_messages(columns))
            response.metrics["loss"] += total
        return response

    async def _run_loss(self, request: pb.ForwardBackwardRequest) -> pb.ForwardBackwardResponse:
        given = request.run_loss
        require(self.has_loop, "run_loss is for a run's adapter")
        algorithm = with_defaults(self.config)
        totals, parts = Totals(tokens=given.tokens, sequences=given.sequences), []
        for piece in await asyncio.to_thread(self._pieces, request.samples, None):
            check_columns(piece, algorithm, request.critic)
            work = partial(self.adapter.add_run_loss, piece, algorithm, totals, request.critic)
            parts.append(await self.compute(work, piece))
        metrics = Metrics(*parts)
        return pb.ForwardBackwardResponse(metrics=metrics.totals, metric_weights=metrics.weights)

    def _pieces(
        self, messages: Sequence[pb.TrainingSample], loss: SumLoss | None
    ) -> list[list[Sample]]:
        require(len(messages) <= _MOST_SAMPLES, f"a request takes {_MOST_SAMPLES:,} samples")
        limits = self.base.limits, self.base.description.max_tokens
        samples = [to_sample(each, *limits, f"sample {n}") for n, each in enumerate(messages)]
        for number, sample in enumerate(samples if loss else ()):
            assert loss
            if odd := (sample.columns.keys() - {"weights"}) ^ loss.columns:
                wanted = ", ".join(["weights", *sorted(loss.columns)])
                require(False, f"sample {number}: {min(odd):.80}: {loss.name} takes {wanted}")
        return self.adapter.pieces(samples)

    def _check_critic(self, critic: bool) -> None:
        require(not critic or self.config.algorithm.critic, "the adapter has no critic")


def _check_step(rate: float, adam: pb.AdamSettings | None) -> None:
    require(0 <= rate < math.inf, "learning_rate must be at least 0")
    if adam:
        require(0 <= adam.beta1 < 1 and 0 <= adam.beta2 < 1, "a beta must be from 0 up to 1")
        require(0 < adam.eps < math.inf, "eps must be above 0")
        for name in ("weight_decay", "max_grad_norm"):
            require(0 <= getattr(adam, name) < math.inf, f"{name} must be at least 0")


def _messages(columns: Sequence[Column]) -> list[pb.Column]:
    return [pb.Column(values=column) for column in columns]
