"""Runs episodes for the sampling queue and for the Rollout call."""

import asyncio
import secrets
import time
from contextlib import AsyncExitStack

import grpc

from groupmesh import rpc
from groupmesh.agents import OverlongPrompt
from groupmesh.rpc.chat_server import ChatServerError
from groupmesh.server.statuses import Context, Refusal, as_status, require
from groupmesh.v1.rollout_pb2 import RolloutRequest, RolloutResponse
from groupmesh.v1.rollout_pb2_grpc import RolloutServiceServicer
from groupmesh.v1.work_pb2 import Claim
from groupmesh_services.agent_loop.runner import EpisodeRunner, GroupSpec
from groupmesh_services.worker.run_cache import RunCache

MAX_EPISODES = 4096


class Rollouts(RolloutServiceServicer):
    def __init__(self, runners: RunCache[EpisodeRunner]) -> None:
        self._runners = runners

    async def fill(self, claim: Claim) -> None:
        group, started = claim.group, time.monotonic()
        async with self._runners.using(claim.config_json) as runner:
            try:
                await runner.fill(group, claim.policy)
            except OverlongPrompt:
                if runner.kit.config.data.overlong != "skip":
                    raise
                group.overlong = True
        group.sampling_seconds = time.monotonic() - started

    async def Rollout(self, request: RolloutRequest, context: Context) -> None:
        async with as_status(context), AsyncExitStack() as stack:
            size = len(request.seeds)
            require(1 <= size <= MAX_EPISODES, f"give 1 to {MAX_EPISODES} seeds")
            require(request.prompt.messages, "the prompt has no messages")
            require(request.sampling.max_tokens > 0, "sampling.max_tokens must be at least 1")
            config = await self._runners.config_of(request.run)
            runner = await stack.enter_async_context(self._runners.using(config))
            trace, name = rpc.incoming_traceparent(context), secrets.token_hex(8)
            spec = GroupSpec(request.prompt, request.sampling, request.policy, size, trace, name)
            outbox: asyncio.Queue[RolloutResponse] = asyncio.Queue()

            async def episode(index: int, seed: int) -> None:
                def send(**content: object) -> None:
                    outbox.put_nowait(RolloutResponse(index=index, **content))  # type: ignore[arg-type]

                on_event = (lambda event: send(event=event)) if request.send_events else None
                send(trajectory=await runner.run(spec, seed, on_event))

            async def write() -> None:
                left = size
                while left:
                    await context.write(response := await outbox.get())
                    left -= response.HasField("trajectory")

            try:
                await rpc.gather([write(), *(episode(*item) for item in enumerate(request.seeds))])
            except OverlongPrompt as error:
                if runner.kit.config.data.overlong != "skip":
                    raise
                raise Refusal(grpc.StatusCode.OUT_OF_RANGE, str(error)) from None
            except ChatServerError as error:
                raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None
