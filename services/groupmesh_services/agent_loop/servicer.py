"""Runs episodes for the sampling queue and for the Rollout call."""

import asyncio
import secrets
import time

from groupmesh import rpc
from groupmesh.v1.rollout_pb2 import RolloutRequest, RolloutResponse
from groupmesh.v1.rollout_pb2_grpc import RolloutServiceServicer
from groupmesh.v1.work_pb2 import ClaimGroupsResponse
from groupmesh_services.agent_loop.single_turn import SingleTurn, Task
from groupmesh_services.run_cache import RunCache
from groupmesh_services.serving import Context
from groupmesh_services.statuses import as_status, require

MAX_EPISODES = 4096


class Rollouts(RolloutServiceServicer):
    def __init__(self, agents: RunCache[SingleTurn]) -> None:
        self._agents = agents

    async def fill(self, claim: ClaimGroupsResponse) -> None:
        group, started = claim.group, time.monotonic()
        agent = await self._agents.for_config(claim.config_json)
        session = f"{claim.lease.run}/{group.slot}/{len(group.discarded)}"
        task = Task(group.prompt, group.sampling, claim.policy, session, group.traceparent)
        group.trajectories.extend(await rpc.gather(agent.run(task, seed) for seed in group.seeds))
        group.sampling_seconds = time.monotonic() - started

    async def Rollout(self, request: RolloutRequest, context: Context) -> None:
        async with as_status(context):
            require(1 <= len(request.seeds) <= MAX_EPISODES, f"give 1 to {MAX_EPISODES} seeds")
            require(request.prompt.messages, "the prompt has no messages")
            agent = await self._agents.for_run(request.run)
            session, trace = secrets.token_hex(8), rpc.incoming_traceparent(context)
            task = Task(request.prompt, request.sampling, request.policy, session, trace)
            writing = asyncio.Lock()

            async def episode(index: int, seed: int) -> None:
                trajectory = await agent.run(task, seed)
                async with writing:
                    await context.write(RolloutResponse(index=index, trajectory=trajectory))

            await rpc.gather(episode(index, seed) for index, seed in enumerate(request.seeds))
