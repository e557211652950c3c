"""The places where a term's micro-batches are scored."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from typing import Protocol

import grpc

from groupmesh import rpc
from groupmesh.config.rewards import RewardTerm, Scoring
from groupmesh.errors import UserError
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.reward_pb2_grpc import RewardServiceStub
from groupmesh.v1.types_pb2 import Reward
from groupmesh_services.reward.batcher import Batcher, Pending
from groupmesh_services.reward.loading import load_scorer
from groupmesh_services.reward.process import ScoringProcess
from groupmesh_services.reward.scorers.scorer import RunFacts

log = logging.getLogger(__name__)
_REMOTE_STREAMS = 8


class Backend(Protocol):
    async def start(self) -> None: ...

    def score(self, group: Sequence[ScoreRequest]) -> list[asyncio.Future[Reward]]: ...

    async def close(self) -> None: ...


class _Pool:
    def __init__(self, settings: Scoring, consumers: int) -> None:
        self._batcher = Batcher(settings.batch_size, settings.batch_wait, consumers)
        self._consumers, self._grouped = consumers, False
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self._tasks = [asyncio.create_task(self._consume(n)) for n in range(self._consumers)]

    def score(self, group: Sequence[ScoreRequest]) -> list[asyncio.Future[Reward]]:
        parts = [group] if self._grouped and group else [[request] for request in group]
        return [result for part in parts for result in self._batcher.submit(part)]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _consume(self, number: int) -> None:
        raise NotImplementedError


class ProcessPool(_Pool):
    """Scores in processes, replacing any that hangs, crashes or swells. Only the culprit fails."""

    def __init__(self, term: RewardTerm, settings: Scoring, run: RunFacts) -> None:
        super().__init__(settings, settings.workers)
        self._processes = [
            ScoringProcess(term, settings, run, self._after_loss) for _ in range(settings.workers)
        ]

    async def start(self) -> None:
        await rpc.gather(process.start() for process in self._processes)
        self._grouped = self._processes[0].grouped
        await super().start()

    async def close(self) -> None:
        await super().close()
        await rpc.gather(process.stop() for process in self._processes)

    async def _consume(self, number: int) -> None:
        process = self._processes[number]
        while True:
            batch: list[Pending] = []
            try:
                await process.start()  # A replacement starts now, not when work comes.
                batch = await self._batcher.take(spread=not process.batched)
                await self._score(process, batch)
            except (UserError, OSError) as error:
                # The file no longer loads. Callers get that as the reason, and nobody waits.
                _fail(batch or await self._batcher.take(), str(error))

    async def _score(self, process: ScoringProcess, batch: list[Pending]) -> None:
        if is_suspect := batch[0].suspect:  # It has the process to itself.
            await process.drain()
        await process.start()  # It may have died while idle.
        await process.score(batch)
        if is_suspect:
            await process.drain()

    def _after_loss(self, process: ScoringProcess, rest: list[Pending], reason: str) -> None:
        log.warning("replacing a scoring process: %s", reason)
        is_unclear = process.batched or process.overlaps
        if len(rest) == 1 or not is_unclear:
            _fail([rest.pop(0)], reason)
        for pending in rest:
            pending.suspect = is_unclear
        self._batcher.put_back(rest)


class InProcess(_Pool):
    """Scores on the service's main thread, for debugging. It blocks, and nothing limits it."""

    def __init__(self, term: RewardTerm, settings: Scoring, run: RunFacts) -> None:
        super().__init__(settings, 1)
        self._scorer = load_scorer(term, 3600, run)
        self._grouped = self._scorer.grouped

    async def _consume(self, number: int) -> None:
        while True:
            batch = await self._batcher.take()
            size = len(batch[0].requests)
            rewards = self._scorer.rewards(_requests(batch), size)
            # An async scorer runs a loop of its own, which cannot start inside this one.
            if self._scorer.awaits:
                rewards = iter(await asyncio.to_thread(list, rewards))
            for pending in batch:
                pending.answer(list(itertools.islice(rewards, size)))


class Remote(_Pool):
    """Sends each micro-batch as one Score stream to someone else's server."""

    def __init__(self, address: str, settings: Scoring) -> None:
        super().__init__(settings, _REMOTE_STREAMS)
        self._address, self._timeout = address, settings.timeout
        self._stub = RewardServiceStub(rpc.connect_outside(address))

    async def _consume(self, number: int) -> None:
        while True:
            batch = await self._batcher.take()
            requests = [
                ScoreRequest(id=i, prompt=r.prompt, trajectory=r.trajectory, step=r.step)
                for i, r in enumerate(_requests(batch))
            ]
            reason = "it sent no result"
            try:
                stream = self._stub.Score(
                    iter(requests), timeout=self._timeout, wait_for_ready=True
                )
                async for response in stream:
                    if 0 <= response.id < len(batch):
                        batch[response.id].answer([response.reward])
            except grpc.aio.AioRpcError as error:
                reason = rpc.reason_for(error)
            _fail(batch, f"the scorer at {self._address} failed: {reason}")


def _fail(batch: Sequence[Pending], reason: str) -> None:
    for pending in batch:
        pending.answer([Reward(error=reason)] * len(pending.requests))


def _requests(batch: Sequence[Pending]) -> list[ScoreRequest]:
    return [request for pending in batch for request in pending.requests]
