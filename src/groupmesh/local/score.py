"""`groupmesh score`: sends a file's responses through a reward service."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from groupmesh import rpc
from groupmesh.config.rewards import RewardSettings
from groupmesh.data.rows import read_responses, to_prompt
from groupmesh.evaluation import score_all
from groupmesh.local.mesh import Mesh, scratch_folder
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.reward_pb2_grpc import RewardServiceStub
from groupmesh.v1.types_pb2 import FINISH_REASON_ERROR, Prompt, Reward, Trajectory

_STREAM_ROWS = 2048


def score_file(settings: RewardSettings, file: str, emit: Callable[[Reward], None]) -> None:
    """Reads every row first, so that a bad one is reported before anything is printed."""
    score_requests(settings, list(_requests(file)), emit)


def stored_request(number: int, row: dict[str, Any]) -> ScoreRequest:
    """From a row of a run's episodes. An agent's own error stands, and a scorer's does not."""
    trajectory = Trajectory.FromString(row["trajectory_pb"])
    if trajectory.stop_reason != FINISH_REASON_ERROR:
        trajectory.ClearField("reward")
    prompt = Prompt.FromString(row["prompt_pb"])
    return ScoreRequest(id=number, prompt=prompt, trajectory=trajectory, step=row["step"] - 1)


def score_requests(
    settings: RewardSettings, given: Iterable[ScoreRequest], emit: Callable[[Reward], None]
) -> None:
    requests = iter(given)

    async def send(address: str) -> None:
        async with rpc.connect(address) as channel:
            while batch := list(itertools.islice(requests, _STREAM_ROWS)):
                for reward in await score_all(RewardServiceStub(channel), batch):
                    emit(reward)

    with scratch_folder() as scratch, Mesh(scratch, Path(scratch, "logs"), queues=False) as mesh:
        mesh.start_reward(settings)
        mesh.wait_for("reward")
        mesh.supervisor.watch(send(mesh.address["reward"]))


def _requests(file: str) -> Iterator[ScoreRequest]:
    for number, (row, response) in enumerate(read_responses(file)):
        # JSON can spell half of a surrogate pair, and protobuf cannot carry one.
        trajectory = Trajectory(response=response.encode(errors="replace").decode())
        yield ScoreRequest(id=number, prompt=to_prompt(row), trajectory=trajectory)
