"""One step of 512 prompts x 16 samples x 32,768 tokens, through a real coordinator and Redis."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
from redis.asyncio import Redis

from groupmesh import rpc
from groupmesh.server.serving import start_server
from groupmesh.v1 import training_pb2, work_pb2
from groupmesh.v1.types_pb2 import Group
from groupmesh_services.coordinator.runs import Runs
from groupmesh_services.coordinator.state import State
from groupmesh_services.coordinator.training import Training
from groupmesh_services.coordinator.work import Work
from groupmesh_trainer.data.advantages import with_advantages
from groupmesh_trainer.data.from_groups import to_samples
from tests.services.coordinator.test_queues import Client
from tests.support.builders import make_config, trajectory
from tests.support.redis_servers import RedisServer

PROMPTS, SAMPLES, TOKENS = 512, 16, 32768


def _episode():
    episode = trajectory([1], [2], reward=1.0)
    segment = episode.sequences[0].segments[1]
    segment.Clear()
    segment.token_ids.extend(np.random.default_rng(0).integers(150_000, size=TOKENS).tolist())
    segment.sampled.logprobs.extend([-1.0] * TOKENS)
    return episode


def _bytes_per_token(episode) -> float:
    """Measures what the leader keeps of a group, beside its message."""
    config, groups = make_config(), [Group(trajectories=[episode] * SAMPLES)]
    to_samples(groups, config)
    tracemalloc.start()
    kept = with_advantages(to_samples(groups, config), config)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / sum(map(len, kept[0][0]))


async def measure() -> tuple[list[str], bool]:
    with tempfile.TemporaryDirectory() as scratch:
        (server := RedisServer(Path(scratch))).start()
        state, episode = State(redis := Redis.from_url(server.url)), _episode()
        grpc_server, port = await start_server(
            "127.0.0.1:0", Runs(state), Work(state), Training(state)
        )
        try:
            client = Client(rpc.connect(f"127.0.0.1:{port}"), Path(scratch))
            shape = {"prompts_per_step": PROMPTS, "group_size": SAMPLES, "response_length": TOKENS}
            await client.begin(rollout=shape)
            started, before, most = time.monotonic(), psutil.Process().memory_info().rss, 0
            for stage in (work_pb2.STAGE_SAMPLE, work_pb2.STAGE_SCORE):
                while claims := await client.claim(stage, limit=8):
                    for claim in claims:
                        claim.group.trajectories.extend(
                            [episode] * (SAMPLES - len(claim.group.trajectories))
                        )
                        request = work_pb2.SubmitGroupRequest(lease=claim.lease, group=claim.group)
                        await client.work.SubmitGroup(request)
            slots, size = [], 0
            async for reply in client.training.ReadBatch(
                training_pb2.ReadBatchRequest(run=client.name, step=1)
            ):
                slots += [
                    group.slot for group in reply.groups if len(group.trajectories) == SAMPLES
                ]
                size, most = size + reply.ByteSize(), max(most, psutil.Process().memory_info().rss)
            assert slots == list(range(PROMPTS))
            seconds, peak = time.monotonic() - started, (await redis.info())["used_memory_peak"]
        finally:
            await grpc_server.stop(None)
            await redis.aclose()
            server.kill()
    return [
        f"A step of {PROMPTS} x {SAMPLES} x {TOKENS:,} tokens is {size / 1e9:.2f} GB, and passes "
        f"both queues in {seconds:.0f} s. Redis's peak is {peak / 1e6:.1f} MB, and the coordinator "
        f"grows by {(most - before) / 1e6:.0f} MB. The trainer's samples take "
        f"{_bytes_per_token(episode):.0f} bytes a token"
    ], peak < 2**28
