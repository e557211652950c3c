"""The first release's own processes begin a run, and today's end it."""

import io
import os
import subprocess
import tarfile

import pytest

from groupmesh.v1.runs_pb2 import RUN_STATE_SUCCEEDED
from tests.chaos.faults import AGENT
from tests.shared_mesh.conftest import started
from tests.support.builders import ROOT
from tests.support.commands import Project, alive, wait_for

pytestmark = pytest.mark.long
FIRST_RELEASE = "6b11ba5"


def test_an_upgrade_in_the_middle_of_a_run_loses_nothing(tiny, tmp_path, monkeypatch):
    archive = subprocess.run(
        ["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(old := tmp_path / "old", filter="data")
    rollout = {"agents": "agent.py", "agent": "leisurely", "group_size": 2, "max_staleness": 1}
    project = Project(
        tmp_path / "project",
        tiny(),
        rollout=rollout,
        trainer__steps=30,
        trainer__checkpoint_every=4,
        rollout__response_length=6,
    )
    (project.folder / "agent.py").write_text(AGENT)
    (folder := tmp_path / "mesh").mkdir()
    with monkeypatch.context() as patch:
        patch.setenv(
            "PYTHONPATH", os.pathsep.join(str(old / p) for p in ("src", "services", "trainer"))
        )
        with started(folder, tiny(), "--team=red", "--port=0") as mesh:
            assert not hasattr(mesh, "tinker_url")
            mesh.command("red.member", "runs", "submit", project.config, "--name=main")
            wait_for(lambda: mesh.client("red").get("main").step >= 6)
            processes, token = (
                mesh.find("groupmesh_trainer").parent().children(True),
                mesh.token("red.member"),
            )
    wait_for(lambda: not any(map(alive, processes)))
    project.run = folder / "storage/teams/red/runs/main"
    before = project.lines("metrics")
    assert len(before) < 30

    def accepted():
        text = (folder / "logs/red.agent_loop.log").read_text()
        return [line.partition("slot ")[2] for line in text.splitlines() if "is accepted" in line]

    with started(folder, tiny(), "--port=0") as mesh:
        assert mesh.token("red.member") == token
        *_, run = mesh.client("red").watch("main")
        assert run.state == RUN_STATE_SUCCEEDED, run.error
    project.assert_accounted(30)
    assert project.lines("metrics")[:4] == before[:4]
    assert max(line["logprob_gap"] for line in project.lines("metrics")) < 1
    slots = [text.split()[0] for text in accepted()]
    assert len(slots) == len(set(slots)) > 110
