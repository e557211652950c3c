"""What members and operators can find out about a mesh."""

import json
import time
import urllib.request

import pytest

from groupmesh.client import Client
from groupmesh.errors import UserError
from tests.support.commands import Project


def test_a_mistake_in_code_ends_the_run_at_its_start_and_is_in_its_logs(mesh, tmp_path):
    project = Project(tmp_path, mesh.model, trainer__steps=1000)
    (tmp_path / "reward.py").write_text("import a_missing_module\n")
    mesh.client("red").submit(project.config, run_id="mistaken")
    errors = mesh.command("red.member", "runs", "watch", "mistaken", code=2).stderr
    assert "reward.py" in errors and "a_missing_module" in errors
    assert mesh.client("red").get("mistaken").step == 0
    logs = mesh.command("red.member", "runs", "logs", "mistaken", "--follow").stdout
    assert "reward: slot" in logs and "a_missing_module" in logs


def test_a_token_expires_and_the_audit_log_says_who_did_what(mesh, trained):
    made = mesh.command("admin", "teams", "token", "member", "--team=red", "--days=0.00003")
    client, identifier = Client(mesh.address, made.stdout.strip()), made.stderr.split()[-1]
    client.cancel("main")
    with pytest.raises(UserError, match="another team"):
        client.delete("teams/blue/runs/main")
    with pytest.raises(UserError, match="the token has expired"):
        while client.get("main"):
            time.sleep(0.2)
    entries = [*map(json.loads, mesh.command("admin", "teams", "audit").stdout.splitlines())]
    assert [
        (e["action"], e["target"], e["outcome"]) for e in entries if e["token"] == identifier
    ] == [
        ("CancelRun", "teams/red/runs/main", "done"),
        ("DeleteRun", "teams/blue/runs/main", "that belongs to another team"),
    ]
    assert f"{identifier} (member teams/red)" in {entry["target"] for entry in entries}
    assert made.stdout.strip() not in json.dumps(entries)


def test_a_trainer_host_has_metrics(mesh):
    targets = json.loads((mesh.folder / "prometheus.json").read_text())
    (address,) = next(t["targets"] for t in targets if t["labels"]["instance"] == "red.trainer")
    headers = {"Authorization": f"Bearer {mesh.token('admin')}"}
    request = urllib.request.Request(f"http://{address}/metrics", headers=headers)
    assert b"groupmesh_host_step" in urllib.request.urlopen(request).read()
