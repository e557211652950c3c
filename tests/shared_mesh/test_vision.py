from pathlib import Path

import pytest

from groupmesh.ui.groups import training_group
from groupmesh.ui.remote import RemoteMesh
from tests.support.builders import read_lines
from tests.support.pictured import pictured_project


@pytest.mark.runs
def test_a_run_takes_its_pictures_to_a_mesh(seeing_mesh, tmp_path, monkeypatch):
    project, client = pictured_project(tmp_path, seeing_mesh.model), seeing_mesh.client("red")
    client.submit(project.config, run_id="main")
    *_, run = client.watch("main")
    lines = read_lines(Path(run.directory, "metrics.jsonl"))
    assert len(lines) == 2, run.error
    assert all(line["logprob_gap"] < 1e-4 and not line["episodes_failed"] for line in lines)

    monkeypatch.setenv("GROUPMESH_TOKEN", seeing_mesh.token("red.member"))
    source = RemoteMesh(seeing_mesh.address, None, None)
    shown = [len(training_group(source, "main", 1, str(slot))["thumbnails"]) for slot in range(6)]
    assert sorted(shown) == [0, 1, 1, 1, 1, 2]
