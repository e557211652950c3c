"""Changing and branching runs on a shared mesh."""

import json
import os
from pathlib import Path

import pytest

from groupmesh.errors import UserError
from groupmesh.runs.references import resolve_reference
from groupmesh.v1 import runs_pb2
from tests.support.builders import read_lines, settings, write_lines
from tests.support.commands import Project, wait_for
from tests.support.models import save_adapter


def finish(client, *arguments):
    *_, run = client.watch(client.submit(*arguments).name)
    assert run.state == runs_pb2.RUN_STATE_SUCCEEDED, run.error
    return Path(run.directory)


def test_a_branch_of_a_run_is_changed_and_its_stored_groups_are_dropped(mesh, trained, tmp_path):
    options = {"trainer__checkpoint_every": 1000, "algorithm__kl_coef": 0.1}
    project, client = Project(tmp_path, mesh.model, **options), mesh.client("red")
    name = client.submit(
        project.config, ["start_from=main@12", "trainer.steps=1000"], "branch"
    ).name
    wait_for(lambda: client.get(name).step >= 3)
    root = Path(client.cancel(name).directory)
    parent = resolve_reference(trained["red"].directory).policy
    assert resolve_reference(f"{root}@0").policy.digest == parent.digest

    # The parent may have learnt one answer so well that no group would have a signal.
    changes = ["rollout.response_length=4", "rollout.temperature=2", "trainer.steps=2"]
    finish(client, project.config, changes, "branch")
    first, second = read_lines(root / "metrics.jsonl")
    assert first["kl_loss"] < 1e-9 < second["kl_loss"] and first["logprob_gap"] < 1e-4
    assert first["length_max"] == second["length_max"] == 4
    assert [line["slot"] for line in read_lines(root / "ledger.jsonl")] == list(range(8))
    with pytest.raises(UserError, match="start_from=teams/red/runs/branch@2 --name branch-2"):
        client.submit(project.config, ["seed=5"], "branch")
    client.delete("branch")


def test_a_dict_with_an_adapter_and_a_named_set_is_uploaded(mesh, tmp_path):
    save_adapter(mesh.model, tmp_path / "adapter", r=20, use_rslora=True)
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": "1"}])
    data = {"train": rows, "eval": [{"path": rows, "name": "held"}]}
    options = {"start_from": tmp_path / "adapter", "trainer__steps": 1, "eval__every": 1}
    client = mesh.client("blue")
    finish(client, settings(mesh.model, data=data, **options), [], "uploaded")
    client.download("uploaded", copy := tmp_path / "copy")
    client.delete("uploaded")
    assert read_lines(copy / "metrics.jsonl")[0]["logprob_gap"] < 1e-4
    assert list(read_lines(copy / "eval.jsonl")[0]["by_data_source"]) == ["held"]
    assert resolve_reference(f"{copy}@0").weights and len(os.listdir(copy / "evaluations")) == 2


def test_a_team_cannot_start_from_another_teams_weights(mesh, trained, tmp_path):
    project, client = Project(tmp_path, mesh.model), mesh.client("blue")
    with pytest.raises(UserError, match="start_from: must be teams/blue/runs/RUN"):
        client.submit(project.config, ["start_from=teams/red/runs/main"])
    spec, theirs = json.loads(trained["blue"].config_json), trained["red"].directory
    link = Path(trained["blue"].directory, "start")
    link.symlink_to(resolve_reference(theirs).weights)
    try:
        for start, reason in [
            (theirs, "must be"),
            ("teams/blue/runs/../../red/runs/main", "must be"),
            ("teams/blue/runs/main@0", "start is no plain file"),
        ]:
            given = json.dumps(spec | {"start_from": start, "engine": {}})
            request = runs_pb2.CreateRunRequest(parent="teams/blue", config_json=given)
            with pytest.raises(UserError, match=reason):
                client._call(client._runs.CreateRun, request)
    finally:
        link.unlink()
