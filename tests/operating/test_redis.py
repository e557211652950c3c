"""A mesh outlasts a Redis that fails over and loses writes, and one that is out of memory."""

import subprocess
import threading

import pytest
import redis

from groupmesh.client import Client
from groupmesh.config.shared_engine import engine_config
from groupmesh.local.mesh import Mesh
from groupmesh.local.ports import Ports, is_listening
from groupmesh.local.redis_server import find_server
from groupmesh.local.up import _enrol
from groupmesh.v1 import runs_pb2 as pb
from tests.chaos.faults import AGENT
from tests.support.commands import Project, wait_for

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]


@pytest.fixture
def servers(tmp_path):
    """A master, its replica and a sentinel, by name, each with its process and a client."""
    ports, found = Ports(), {}
    master, replica, sentinel = (int(ports.reserve().split(":")[1]) for _ in range(3))
    watching = (
        "monitor mesh 127.0.0.1 {} 1",
        "auth-pass mesh secret",
        "down-after-milliseconds mesh 1000",
    )
    for name, port, lines in [
        ("master", master, ["save ''", "repl-diskless-sync-delay 0"]),
        ("replica", replica, ["save ''", f"replicaof 127.0.0.1 {master}", "masterauth secret"]),
        ("sentinel", sentinel, [f"sentinel {line.format(master)}" for line in watching]),
    ]:
        (folder := tmp_path / name).mkdir()
        common = [f"port {port}", "bind 127.0.0.1", "requirepass secret", f"dir {folder}"]
        (folder / "conf").write_text("\n".join([*common, *lines, ""]))
        command = [find_server(), folder / "conf", *["--sentinel"] * (name == "sentinel")]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        found[name] = process, redis.Redis("127.0.0.1", port, password="secret")
        wait_for(lambda port=port: is_listening(f"127.0.0.1:{port}"))
        if name == "replica":
            wait_for(lambda: found["replica"][1].info()["master_link_status"] == "up")
    yield found, f"redis+sentinel://:secret@127.0.0.1:{sentinel}/mesh"
    for process, _ in found.values():
        process.kill()
        process.wait()
    ports.release()


@pytest.fixture
def running(servers, tiny, tmp_path):
    """A member's client, and a project whose run `main` has begun."""
    rollout = {"agents": "agent.py", "agent": "leisurely", "group_size": 2, "response_length": 6}
    project = Project(
        tmp_path / "project",
        tiny(),
        rollout=rollout,
        trainer__steps=40,
        trainer__checkpoint_every=4,
    )
    (project.folder / "agent.py").write_text(AGENT)
    project.run, storage = tmp_path / "storage/teams/red/runs/main", f"--storage={tmp_path}/storage"
    with Mesh(tmp_path, tmp_path / "logs", queues=True) as mesh:
        command = mesh._service("coordinator", "coordinator", storage, f"--models={tiny()}")
        mesh.supervisor.start("coordinator", command, {"GROUPMESH_REDIS_URL": servers[1]})
        mesh.start_engines(engine_config([f"model={tiny()}"]), storage)
        mesh.supervisor.watch(_enrol(mesh.address["coordinator"], "red", tmp_path))
        mesh.start_team(
            "red", {"GROUPMESH_TOKEN": (tmp_path / "red.worker").read_text().strip()}, []
        )
        client = Client(mesh.address["coordinator"], (tmp_path / "red.member").read_text().strip())
        client.submit(project.config, run_id="main")
        wait_for(lambda: client.get("main").step >= 2)
        yield client, project


def test_a_failover_that_loses_writes_loses_no_slot_and_no_run(servers, running):
    (found, _), (client, project) = servers, running
    (master, first), (replica, _) = found["master"], found["replica"]
    client.submit(project.config, run_id="cancelled")
    first.execute_command("WAIT", 1, 5000)
    # From here on, the replica hears nothing.
    found["replica"][1].config_set("masterauth", "wrong")
    first.client_kill_filter(_type="replica")
    client.cancel("cancelled")
    client.submit(project.config, ["trainer.steps=1"], run_id="unheard")
    step = client.get("main").step
    wait_for(lambda: client.get("main").step >= step + 5)
    master.kill()
    ends = {}
    for name in ("main", "unheard", "cancelled"):
        *_, ends[name] = client.watch(name)
    assert [run.state for run in ends.values()] == [pb.RUN_STATE_SUCCEEDED] * 2 + [
        pb.RUN_STATE_CANCELLED
    ]
    assert replica.poll() is None
    project.assert_accounted(40)


def test_a_redis_that_is_out_of_memory_is_named_and_outlasted(servers, running, tmp_path):
    (client, project), master = running, servers[0]["master"][1]
    master.config_set("maxmemory", 1)
    wait_for(lambda: "Redis is out of memory" in client.get("main").waiting)
    wait_for(
        lambda: "warning: Redis is out of memory" in (tmp_path / "logs/coordinator.log").read_text()
    )
    threading.Timer(1, master.config_set, ("maxmemory", 0)).start()
    first, *_, last = client.watch("main")
    assert first.waiting and (last.state, last.waiting) == (pb.RUN_STATE_SUCCEEDED, "")
    project.assert_accounted(40)
