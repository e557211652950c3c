"""Scores for the scoring queue and for the Score stream."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from groupmesh import rpc, tracing
from groupmesh.v1.reward_pb2 import ScoreRequest, ScoreResponse
from groupmesh.v1.reward_pb2_grpc import RewardServiceServicer
from groupmesh.v1.work_pb2 import Claim
from groupmesh_services.reward.rubric import Rubric
from groupmesh_services.run_cache import RunCache
from groupmesh_services.statuses import Context, as_status

# Beyond this, a stream is not read until some of its results have been sent.
_UNANSWERED_PER_STREAM = 1024


class Rewards(RewardServiceServicer):
    def __init__(self, rubrics: RunCache[Rubric]) -> None:
        self._rubrics = rubrics

    async def fill(self, claim: Claim) -> None:
        group, started = claim.group, time.monotonic()
        requests = [
            ScoreRequest(prompt=group.prompt, trajectory=t, step=claim.policy.step)
            for t in group.trajectories
        ]
        async with self._rubrics.using(claim.config_json) as rubric:
            with tracing.span("score group", group.traceparent):
                rewards = await rpc.gather(map(rubric.score, requests))
        for trajectory, reward in zip(group.trajectories, rewards, strict=True):
            trajectory.reward.CopyFrom(reward)
        group.scoring_seconds = time.monotonic() - started

    async def Score(self, requests: AsyncIterator[ScoreRequest], context: Context) -> None:
        room, writing = asyncio.Semaphore(_UNANSWERED_PER_STREAM), asyncio.Lock()
        traceparent = rpc.incoming_traceparent(context)
        rubrics: dict[str, Rubric] = {}
        tasks: set[asyncio.Task[None]] = set()

        async def answer(request: ScoreRequest) -> None:
            with tracing.span("score", traceparent):
                reward = await rubrics[request.run].score(request)
            async with writing:
                await context.write(ScoreResponse(id=request.id, reward=reward))
            room.release()

        async with as_status(context), AsyncExitStack() as stack:
            try:
                async for request in requests:
                    if request.run not in rubrics:
                        using = self._rubrics.using(await self._rubrics.config_of(request.run))
                        rubrics[request.run] = await stack.enter_async_context(using)
                    await room.acquire()
                    task = asyncio.create_task(answer(request))
                    tasks.add(task)
                    task.add_done_callback(tasks.discard)
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
