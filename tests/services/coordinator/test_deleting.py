"""DeleteRun, over gRPC and on a real Redis."""

import json
import os
import shutil

import pytest
from grpc import StatusCode
from redis.asyncio import Redis

from groupmesh.v1 import runs_pb2, teams_pb2, training_pb2
from groupmesh_services.coordinator.runs import Runs
from groupmesh_services.coordinator.state import State
from groupmesh_services.coordinator.training import Training
from groupmesh_services.coordinator.work import Work
from tests.services.coordinator.test_queues import Client, refused


class Member(Client):
    """Submits its run from an upload of one prompt."""

    async def submit_prompt(self, prompt, request_id="same"):
        content = f"question,answer\n{prompt},1\n".encode()
        upload = {"folder": prompt, "name": "rows.csv", "size": len(content), "content": content}
        path = (
            await self.runs.UploadFile([runs_pb2.UploadFileRequest(parent="teams/t", **upload)])
        ).path
        spec = {
            "model": "m",
            "data": {"train": path},
            "rollout": {"prompts_per_step": 1, "group_size": 2},
        }
        fields = {"run_id": self.run_id, "request_id": request_id, "config_json": json.dumps(spec)}
        await self.runs.CreateRun(runs_pb2.CreateRunRequest(parent="teams/t", **fields))

    async def first_prompt(self):
        await self.training.ClaimRun(training_pb2.ClaimRunRequest(parent="teams/t", host="h"))
        await self.attach("token")
        await self.sync(0)
        await self.complete()
        (group,) = await self.read(1)
        return group.prompt.messages[0].content

    async def cancel(self):
        await self.runs.CancelRun(runs_pb2.CancelRunRequest(name=self.name))

    async def delete(self):
        await self.runs.DeleteRun(runs_pb2.DeleteRunRequest(name=self.name))


@pytest.fixture
async def member(redis_server, serve, tmp_path):
    async with Redis.from_url(redis_server.url) as redis:
        state = State(redis, tmp_path, ["m"])
        state.registry.set_team(teams_pb2.Team(name="teams/t"))
        channel = (await serve(Runs(state), Work(state), Training(state)))[1]
        member = Member(channel, tmp_path / "teams/t/runs")
        member.redis = redis
        yield member


async def test_only_an_ended_run_is_deleted_and_nothing_of_it_stays(member):
    await member.submit_prompt("old")
    await member.first_prompt()
    await refused(member.delete(), StatusCode.FAILED_PRECONDITION)
    await member.cancel()
    await member.delete()
    assert await member.redis.keys() == [] and not member.folder.exists()
    await refused(member.delete(), StatusCode.NOT_FOUND)
    await refused(member.sync(1), StatusCode.NOT_FOUND)


@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_new_run_of_that_name_inherits_no_group_plan_or_checkpoint(member, by_hand):
    await member.submit_prompt("old")
    assert await member.first_prompt() == "old"
    await member.cancel()
    if by_hand:
        shutil.rmtree(member.folder)
    else:
        await member.delete()
    (late := member.folder / "checkpoints/1-ab").mkdir(parents=True)
    await member.submit_prompt("new", "other" if by_hand else "same")
    assert await member.first_prompt() == "new" and not late.exists()


async def test_uploads_go_once_they_are_old_and_no_run_names_them(member, tmp_path):
    other, files = Member(member.channel, tmp_path, "other"), tmp_path / "teams/t/files"
    await member.submit_prompt("own")
    await other.submit_prompt("others")
    (files / "forgotten").mkdir()
    for folder in files.iterdir():
        os.utime(folder, (0, 0))
    (files / "recent").mkdir()
    await member.cancel()
    await member.delete()
    assert sorted(path.name for path in files.iterdir()) == ["others", "recent"]
    assert sorted(path.name for path in files.parent.iterdir()) == ["files", "runs"]
