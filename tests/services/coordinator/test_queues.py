"""The queue protocol, over gRPC and on a real Redis."""

import asyncio

import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError
from redis.asyncio import Redis

from groupmesh import rpc
from groupmesh.data.rows import read_rows
from groupmesh.data.snapshot import write_snapshot
from groupmesh.runs.directory import RunDescription, RunDirectory
from groupmesh.server.statuses import to_error
from groupmesh.v1 import runs_pb2, training_pb2, work_pb2
from groupmesh.v1.runs_pb2_grpc import RunServiceStub
from groupmesh.v1.training_pb2_grpc import TrainingServiceStub
from groupmesh.v1.work_pb2 import STAGE_SAMPLE, STAGE_SCORE
from groupmesh.v1.work_pb2_grpc import WorkServiceStub
from groupmesh_services.coordinator import plan
from groupmesh_services.coordinator.runs import Runs
from groupmesh_services.coordinator.state import State
from groupmesh_services.coordinator.training import Training
from groupmesh_services.coordinator.work import MAX_EXPIRIES, Work
from groupmesh_services.worker.leases import LeaseWorker
from tests.support.builders import make_config, trajectory, write_lines


class Client:
    """Plays the trainer and both workers. A run has two prompts a step and two episodes each."""

    def __init__(self, channel, folder, run_id="one"):
        self.channel, self.folder, self.run_id = channel, folder / run_id, run_id
        self.name, self.token = f"teams/t/runs/{run_id}", "first"
        self.runs, self.work = RunServiceStub(channel), WorkServiceStub(channel)
        self.training = TrainingServiceStub(channel)

    async def begin(self, request_id="", **dotted):
        config = make_config(rollout__prompts_per_step=2, rollout__group_size=2, **dotted)
        directory = RunDirectory(self.folder)
        directory.dataset.mkdir(parents=True, exist_ok=True)
        rows = write_lines(self.folder / "rows.jsonl", [{"prompt": f"p{n}"} for n in range(50)])
        digest = write_snapshot(directory.train_rows, read_rows([str(rows)], config.data))
        directory.write(RunDescription(config, digest))
        await self.create(request_id)
        await self.training.ClaimRun(
            training_pb2.ClaimRunRequest(parent="teams/t", host=self.run_id)
        )
        await self.attach(self.token)
        await self.sync(0)

    async def create(self, request_id):
        fields = {"run_id": self.run_id, "directory": str(self.folder), "request_id": request_id}
        return (
            await self.runs.CreateRun(runs_pb2.CreateRunRequest(parent="teams/t", **fields))
        ).run

    async def attach(self, token):
        self.token = token
        await self.training.Attach(training_pb2.AttachRequest(run=self.name, token=token))

    async def sync(self, step, checkpoint=0, token=None, rows=None):
        fields = {"token": token or self.token, "checkpoint_step": checkpoint, "rows": rows}
        await self.training.Sync(
            training_pb2.SyncRequest(run=self.name, policy={"step": step}, **fields)
        )

    async def claim(self, stage=STAGE_SAMPLE, limit=99, seconds=60, wait=0):
        request = work_pb2.ClaimGroupsRequest(
            parent="teams/t", stage=stage, limit=limit, lease_seconds=seconds, wait_seconds=wait
        )
        replies = await rpc.collect(self.work.ClaimGroups, request)
        return [claim for reply in replies for claim in reply.claims]

    async def submit(self, claim, rewards=(0, 1)):
        del claim.group.trajectories[:]
        for reward in rewards if claim.lease.stage == STAGE_SCORE else (None, None):
            claim.group.trajectories.append(trajectory([1], [2], reward=reward))
        await self.work.SubmitGroup(
            work_pb2.SubmitGroupRequest(lease=claim.lease, group=claim.group)
        )

    async def complete(self, stages=(STAGE_SAMPLE, STAGE_SCORE), rewards=(0, 1)):
        for stage in stages:
            for claim in reversed(await self.claim(stage)):
                await self.submit(claim, rewards)

    async def release(self, claim, error=""):
        await self.work.ReleaseLease(work_pb2.ReleaseLeaseRequest(lease=claim.lease, error=error))

    async def read(self, step, wait=0):
        request = training_pb2.ReadBatchRequest(run=self.name, step=step, wait_seconds=wait)
        replies = await rpc.collect(self.training.ReadBatch, request)
        return [group for reply in replies for group in reply.groups]


@pytest.fixture
async def client(redis_server, serve, tmp_path):
    redis = Redis.from_url(redis_server.url)
    state = State(redis)
    listening = asyncio.create_task(state.events.listen())
    client = Client((await serve(Runs(state), Work(state), Training(state)))[1], tmp_path)
    client.redis = redis
    yield client
    listening.cancel()
    await asyncio.wait([listening])
    await redis.aclose()


def slots(claims):
    return [claim.lease.slot for claim in claims]


async def refused(call, code):
    with pytest.raises(AioRpcError) as caught:
        await call
    assert caught.value.code() == code


async def test_rows_that_a_curriculum_chose_past_the_last_step_open_nothing(client):
    await client.begin(trainer__steps=1)
    await client.complete([STAGE_SAMPLE, STAGE_SCORE])
    await client.sync(1, rows={2: 7, 3: 9})
    assert await client.claim() == []


async def test_a_step_is_read_in_slot_order_once_both_stages_are_done(client):
    await client.begin()
    await client.complete([STAGE_SAMPLE])
    assert await client.read(1) == []
    reading = asyncio.create_task(client.read(1, wait=60))
    await client.complete([STAGE_SCORE])
    groups = await reading
    assert [group.slot for group in groups] == [0, 1] and await client.read(1) == groups
    assert len({seed for group in groups for seed in group.seeds}) == 4


async def test_sampling_never_runs_further_ahead_than_the_bound(client):
    await client.begin(rollout__max_staleness=1, trainer__steps=3)
    assert slots(await client.claim(limit=3)) == [0, 1, 2]
    await client.sync(0)
    assert slots(await client.claim()) == [3]
    await client.sync(1)
    claims = await client.claim()
    assert slots(claims) == [4, 5] and claims[0].policy.step == 1
    await client.sync(2)
    assert await client.claim() == []


async def test_an_expired_lease_passes_on_and_its_late_submit_is_refused(client):
    await client.begin()
    (late,) = await client.claim(limit=1, seconds=0.001)
    await asyncio.sleep(0.01)
    (current,) = await client.claim(limit=1)
    assert (current.group.prompt, current.group.seeds) == (late.group.prompt, late.group.seeds)
    await refused(client.submit(late), StatusCode.ABORTED)
    await refused(
        client.work.RenewLease(work_pb2.RenewLeaseRequest(lease=late.lease)), StatusCode.ABORTED
    )
    await client.submit(current)
    await client.submit(current)  # Its reply may have been lost.
    assert slots(await client.claim(STAGE_SCORE)) == [0]


async def test_a_renewed_lease_is_not_claimable(client):
    await client.begin()
    (claim,) = await client.claim(limit=1, seconds=0.001)
    claim.lease.seconds = 60
    await client.work.RenewLease(work_pb2.RenewLeaseRequest(lease=claim.lease))
    await asyncio.sleep(0.01)
    assert slots(await client.claim()) == [1]


async def test_a_new_trainer_fences_the_old_and_keeps_accepted_groups(client):
    await client.begin(rollout__max_staleness=1)
    *accepted, unfinished = await client.claim()
    for claim in accepted:
        await client.submit(claim)
    for claim in (await client.claim(STAGE_SCORE))[:2]:
        await client.submit(claim)
    before = await client.read(1)
    await client.attach("second")
    await refused(client.sync(1, token="first"), StatusCode.ABORTED)
    finish = training_pb2.FinishRunRequest(run=client.name, token="first")
    await refused(client.training.FinishRun(finish), StatusCode.ABORTED)
    await refused(client.submit(unfinished), StatusCode.ABORTED)
    await client.sync(0)
    assert await client.read(1) == before != []
    assert (slots(await client.claim()), slots(await client.claim(STAGE_SCORE))) == ([3], [2])


async def test_accepted_groups_outlive_redis(client, redis_server):
    await client.begin()
    await client.complete()
    before = await client.read(1)
    redis_server.kill()
    await refused(client.sync(0), StatusCode.UNAVAILABLE)
    redis_server.start()
    assert await client.read(1) == before != []


async def test_a_checkpoint_frees_everything_that_it_covers(client):
    await client.begin(trainer__steps=1)
    await client.release((await client.claim(limit=1))[0], "once")
    await client.complete()
    await client.sync(1)
    assert await client.read(1)
    await client.sync(1, checkpoint=1)
    assert {key.split(b":")[-1] for key in await client.redis.keys("groupmesh:{*")} == {
        b"meta",
        b"hosts",
    }


async def test_the_third_failure_fills_the_slot_and_a_plain_release_is_free(client):
    await client.begin()
    for error in ("", "a", "", "b", "c"):
        (claim,) = await client.claim(limit=1)
        assert claim.lease.slot == 0
        await client.release(claim, error)
    await client.complete()
    failed, fine = await client.read(1)
    assert (failed.error, failed.prompt, fine.error) == ("c", claim.group.prompt, "")


async def test_a_slot_that_kills_every_worker_fails_in_the_end(client):
    await client.begin()
    for _ in range(MAX_EXPIRIES + 1):
        await client.claim(seconds=0.001)
        await asyncio.sleep(0.005)
    assert ["vanished" in group.error for group in await client.read(1)] == [True, True]


async def test_a_group_without_signal_draws_again_up_to_the_limit(client):
    await client.begin(algorithm__max_redraws=2)
    for _ in range(3):
        assert await client.read(1) == []
        await client.complete(rewards=(1, 1))
    for group in await client.read(1):
        assert [draw.sampled_tokens for draw in group.discarded] == [2, 2]
        assert len({group.prompt.id, *(draw.prompt_id for draw in group.discarded)}) == 3


async def skip_all(client):
    for claim in await client.claim():
        claim.group.overlong = True
        await client.work.SubmitGroup(
            work_pb2.SubmitGroupRequest(lease=claim.lease, group=claim.group)
        )


async def test_a_skipped_prompt_costs_no_redraw_and_skipping_has_an_end(client, monkeypatch):
    monkeypatch.setattr(plan, "MAX_SKIPS", 2)
    await client.begin(algorithm__max_redraws=1, data__overlong="skip")
    await skip_all(client)
    for _ in range(2):
        await client.complete(rewards=(1, 1))
    draws = [[draw.overlong for draw in group.discarded] for group in await client.read(1)]
    assert draws == [[True, False]] * 2
    await client.sync(1)
    for _ in range(3):
        await skip_all(client)
    assert ["prompt_length" in group.error for group in await client.read(2)] == [True] * 2


async def test_a_redraw_after_a_rollback_waits_for_its_window(client):
    await client.begin(algorithm__max_redraws=1)
    await client.complete()
    await client.sync(1)
    await client.complete([STAGE_SAMPLE])
    await client.attach("second")
    await client.sync(0)
    await client.complete([STAGE_SCORE], rewards=(1, 1))
    assert await client.claim() == []
    await client.sync(1)
    assert [len(claim.group.discarded) for claim in await client.claim()] == [1, 1]


async def test_two_runs_share_the_workers_and_not_their_slots(client, tmp_path):
    other = Client(client.channel, tmp_path, "two")
    await client.begin()
    await other.begin(seed=1)
    await client.complete()
    ours, theirs = await client.read(1), await other.read(1)
    assert len(ours) == len(theirs) == 2 and ours[0].seeds != theirs[0].seeds


async def test_a_repeated_request_changes_nothing_and_a_new_one_resumes(client):
    await client.begin(request_id="r")
    await client.complete()
    assert (await client.create("r")).state == runs_pb2.RUN_STATE_RUNNING
    assert (await client.create("s")).state == runs_pb2.RUN_STATE_PENDING
    assert await client.read(1)


@pytest.mark.parametrize(("reject", "sampled_again"), [(True, [0, 1]), (False, [])])
async def test_groups_outlast_a_crash_but_not_the_trainers_verdict(client, reject, sampled_again):
    await client.begin()
    await client.complete(rewards=("bug", "bug"))
    finish = training_pb2.FinishRunRequest(run=client.name, error="why", reject_groups=reject)
    await client.training.FinishRun(finish)
    (end,) = await rpc.collect(client.runs.WatchRun, runs_pb2.WatchRunRequest(name=client.name))
    assert (end.run.state, end.run.error) == (runs_pb2.RUN_STATE_FAILED, "why")
    await client.begin()
    assert slots(await client.claim()) == sampled_again


async def test_bad_names_and_bad_groups_are_refused(client):
    await client.begin()
    for name in ("teams/t/runs/../x", "teams/t/runs/{a}", "teams/t/runs/a\n"):
        await refused(
            client.runs.GetRun(runs_pb2.GetRunRequest(name=name)), StatusCode.INVALID_ARGUMENT
        )
    await refused(
        client.runs.GetRun(runs_pb2.GetRunRequest(name="teams/t/runs/x")), StatusCode.NOT_FOUND
    )
    await client.complete([STAGE_SAMPLE])
    claim, _ = await client.claim(STAGE_SCORE)
    for rewards in ((1,), (1, None), (1, float("nan"))):
        await refused(client.submit(claim, rewards), StatusCode.INVALID_ARGUMENT)


async def test_each_group_of_a_batch_is_accepted_or_refused_by_itself(client, tmp_path):
    await client.begin(rollout__max_staleness=1)
    await Client(client.channel, tmp_path, "two").begin()
    claims = sorted(await client.claim(), key=lambda claim: (claim.lease.slot, claim.lease.run))
    for claim in claims:
        claim.group.trajectories.extend([trajectory([1], [2], reward=None)] * 2)
    claims[1].lease.token = "stale"
    del claims[2].group.trajectories[0]
    claims[4].lease.run = "teams/t/runs/absent"
    requests = [{"lease": claim.lease, "group": claim.group} for claim in claims]
    batch = work_pb2.BatchSubmitGroupsRequest(parent="teams/t", requests=requests)
    for _ in range(2):  # Its reply may have been lost.
        statuses = (await client.work.BatchSubmitGroups(batch)).statuses
        codes = " ".join(to_error(status).code().name for status in statuses)
        assert codes == "OK ABORTED INVALID_ARGUMENT OK NOT_FOUND OK"
    scoring = {
        (claim.lease.run[-3:], claim.lease.slot) for claim in await client.claim(STAGE_SCORE)
    }
    assert scoring == {("one", 0), ("two", 1), ("one", 3)}


async def test_a_workers_refused_group_fails_alone(client):
    await client.begin()

    async def fill(claim):
        claim.group.trajectories.extend(
            [trajectory([1], [2], reward=None)] * (1 + claim.lease.slot)
        )

    worker = asyncio.create_task(LeaseWorker(client.work, "t", STAGE_SAMPLE, fill, 600).run())
    (claim,) = await client.claim(STAGE_SCORE, wait=60)
    await client.submit(claim)
    failed, fine = await client.read(1, wait=60)
    worker.cancel()
    await asyncio.wait([worker])
    assert (failed.error, fine.error) == ("a group needs 2 trajectories", "")


async def test_state_of_a_newer_format_is_left_alone(client):
    await client.begin()
    await client.redis.hset("groupmesh:{teams/t/runs/one}:meta", "format", 99)
    with pytest.raises(AioRpcError, match="newer format"):
        await client.create("again")


async def test_a_worker_retries_a_failure_and_gives_its_leases_back_when_stopped(client):
    await client.begin()
    seen, both_held = [], asyncio.Event()

    async def fill(claim):
        seen.append(claim.lease.slot)
        if len(seen) == 1:
            raise RuntimeError("once")
        if len(seen) == 3:
            both_held.set()
        await asyncio.Future()

    worker = asyncio.create_task(LeaseWorker(client.work, "t", STAGE_SAMPLE, fill, 600, 2).run())
    await both_held.wait()
    worker.cancel()
    await asyncio.wait([worker])
    assert sorted(seen) == [0, 0, 1] and slots(await client.claim()) == [0, 1]


async def test_a_slow_group_is_passed_over_until_it_is_due_and_a_choice_stands(client):
    rollout = {"take": "first_done", "max_staleness": 1, "max_straggler_staleness": 2}
    await client.begin(**{f"rollout__{key}": value for key, value in rollout.items()})

    async def read(step, passed_over=()):
        request = training_pb2.ReadBatchRequest(run=client.name, step=step, passed_over=passed_over)
        replies = await rpc.collect(client.training.ReadBatch, request)
        return [group.slot for reply in replies for group in reply.groups]

    slow, *others = await client.claim()
    for claim in others:
        await client.submit(claim)
    await client.complete([STAGE_SCORE])
    assert await read(1) == [1, 2]
    progress = {"policy": {"step": 1}, "passed_over": [0]}
    await client.training.Sync(
        training_pb2.SyncRequest(run=client.name, token=client.token, **progress)
    )
    await client.complete()
    assert await read(2, [0]) == []
    await client.submit(slow)
    await client.complete([STAGE_SCORE])
    assert (await read(2, [0]), await read(1)) == ([0, 3], [1, 2])
