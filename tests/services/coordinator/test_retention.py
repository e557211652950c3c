import time

import pytest
from redis.asyncio import Redis

from groupmesh.config.retention import retention_seconds
from groupmesh.errors import UserError
from groupmesh.runs.checkpoints import branch_from_latest, checkpoint_steps, commit_checkpoint
from groupmesh.runs.directory import RunDirectory
from groupmesh_services.coordinator.retention import Retention
from groupmesh_services.coordinator.state import State
from tests.support.builders import make_config, write_lines


async def test_only_what_is_old_and_spare_goes(redis_server, tmp_path):
    async with Redis.from_url(redis_server.url) as redis:
        state, runs = State(redis, tmp_path / "storage"), {}
        for name in ("teams/t/runs/ended", "teams/t/runs/active"):
            runs[name[13:]] = run = RunDirectory(state.storage.of(name))
            branch_from_latest(run.checkpoints, "a")
            for step in (1, 2, 3):
                (run.checkpoints / f"{step}-a").mkdir()
                commit_checkpoint(run.checkpoints / f"{step}-a", step, {})
            write_lines(run.evaluations, [{"step": 1, "accuracy": 1}, {"step": 2, "accuracy": 0}])
            run.media.mkdir()
            (run.media / "image").touch()
            state.storage.write_note(name, {"request_id": "r"})
            await state.store.create(name, "r", str(run.root), make_config())
        await state.finish("teams/t/runs/ended", "", "cancelled")
        retention = Retention(state, retention_seconds(["runs=30", "checkpoints=2", "media=9.5"]))

        async def left_after(days):
            await retention.sweep(time.time() + days * 86400)
            assert checkpoint_steps(runs["active"].checkpoints) == [1, 2, 3]
            ended, known = runs["ended"], await state.store.get("teams/t/runs/ended")
            return checkpoint_steps(ended.checkpoints), ended.media.exists(), bool(known)

        assert await left_after(1) == ([1, 2, 3], True, True)
        assert await left_after(3) == ([1, 3], True, True)
        assert await left_after(10) == ([1, 3], False, True)
        assert await left_after(31) == ([], False, False)
        noted = "".join(entry for hour in state.audit.read(0) for entry in hour)
        assert all(noted.count(f"Delete{kind}") == 1 for kind in ("Checkpoints", "Media", "Run"))


@pytest.mark.parametrize("text", ["runs", "runs=0", "runs=-1", "runs=nan", "logs=3", "=3"])
def test_a_wrong_flag_is_refused(text):
    with pytest.raises(UserError, match="--retain"):
        retention_seconds([text])
