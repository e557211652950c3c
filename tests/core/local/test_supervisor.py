import pytest

from groupmesh.config.schema import Recovery
from groupmesh.errors import GroupmeshError
from groupmesh.local.mesh import Mesh
from groupmesh.local.supervisor import Supervisor


def dying(tmp_path, code):
    return ["sh", "-c", f"echo >> {tmp_path}/starts; echo groupmesh error: no >&2; exit {code}"]


def starts(tmp_path):
    return len((tmp_path / "starts").read_text()) if (tmp_path / "starts").exists() else 0


def test_a_process_that_keeps_dying_ends_the_mesh(tmp_path):
    supervisor = Supervisor(tmp_path)
    supervisor.recovery = Recovery(restarts=2)
    supervisor.start("engine", dying(tmp_path, 1))
    with pytest.raises(GroupmeshError, match="the engine service died"):
        supervisor.wait_until(lambda: starts(tmp_path) > 3)
    assert starts(tmp_path) == 3


@pytest.mark.parametrize("code", [1, 2])
@pytest.mark.parametrize("recovery", [None, Recovery(restarts=0)], ids=["starting", "running"])
def test_a_teams_processes_never_do(tmp_path, monkeypatch, recovery, code):
    monkeypatch.setattr("groupmesh.local.mesh.python_module", lambda *_: dying(tmp_path, code))
    with Mesh(tmp_path, tmp_path, queues=True) as mesh:
        mesh.supervisor.recovery = recovery
        mesh.start_team("careless", {}, [])
        mesh.supervisor.wait_until(lambda: starts(tmp_path) >= 9)
    assert all(log.read_text().count("no") >= 2 for log in tmp_path.glob("careless.*.log"))
