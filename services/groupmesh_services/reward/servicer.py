"""Scores for the scoring queue and for the Score stream."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from groupmesh import rpc
from groupmesh.process import tracing
from groupmesh.server.statuses import Context, as_status, require
from groupmesh.v1.reward_pb2 import ScoreRequest, ScoreResponse
from groupmesh.v1.reward_pb2_grpc import RewardServiceServicer
from groupmesh.v1.work_pb2 import Claim
from groupmesh_services.reward.rubric import Rubric
from groupmesh_services.worker.run_cache import RunCache

# Beyond this, a stream is not read until some of its results have been sent.
_UNANSWERED_PER_STREAM = 1024
_LARGEST_GROUP = 4096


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
                rewards = await rubric.score_group(requests)
        for trajectory, reward in zip(group.trajectories, rewards, strict=True):
            trajectory.reward.CopyFrom(reward)
        group.scoring_seconds = time.monotonic() - started

    async def Score(self, requests: AsyncIterator[ScoreRequest], context: Context) -> None:
        room, writing = asyncio.Semaphore(_UNANSWERED_PER_STREAM), asyncio.Lock()
        traceparent = rpc.incoming_traceparent(context)
        rubrics: dict[str, Rubric] = {}
        tasks: set[asyncio.Task[None]] = set()

        async def answer(group: list[ScoreRequest]) -> None:
            with tracing.span("score", traceparent):
                rewards = await rubrics[group[0].run].score_group(group)
            async with writing:
                for request, reward in zip(group, rewards, strict=True):
                    await context.write(ScoreResponse(id=request.id, reward=reward))
            for _ in group[:_UNANSWERED_PER_STREAM]:
                room.release()

        async with as_status(context), AsyncExitStack() as stack:
            try:
                async for group in _groups(requests):
                    if (run := group[0].run) not in rubrics:
                        using = self._rubrics.using(await self._rubrics.config_of(run))
                        rubrics[run] = await stack.enter_async_context(using)
                    for _ in group[:_UNANSWERED_PER_STREAM]:
                        await room.acquire()
                    task = asyncio.create_task(answer(group))
                    tasks.add(task)
                    task.add_done_callback(tasks.discard)
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()


async def _groups(requests: AsyncIterator[ScoreRequest]) -> AsyncIterator[list[ScoreRequest]]:
    """Yields each group once it is whole. A request that is in no group comes alone."""
    group: list[ScoreRequest] = []
    async for request in requests:
        if not group and not request.group_size:
            yield [request]
            continue
        group.append(request)
        first, size = group[0], request.group_size
        require(0 <= size <= _LARGEST_GROUP, f"group_size must be from 0 to {_LARGEST_GROUP}")
        require(
            (size, request.run, request.prompt.data_source)
            == (first.group_size, first.run, first.prompt.data_source),
            f"request {request.id} has another group_size, run or data_source than its group",
        )
        if len(group) >= size:
            yield group
            group = []
    require(not group, "the stream ended in the middle of a group")
