import pytest

from groupmesh.errors import UserError
from groupmesh.local import up
from groupmesh.runs.directory import exclusive


def test_a_new_folder_outlasts_a_failure_and_takes_one_mesh(tiny, tmp_path, monkeypatch):
    def fail(*_):
        raise UserError("the engine died")

    monkeypatch.setattr(up, "_start", fail)
    arguments = tmp_path / "mesh", up.Options([f"model={tiny()}"], [], [], {}, "", False, []), print
    with pytest.raises(UserError, match="the engine died"):
        up.up(*arguments)
    assert (tmp_path / "mesh/tokens/admin").exists()
    with exclusive(arguments[0], "", ""), pytest.raises(UserError, match="--folder: another mesh"):
        up.up(*arguments)
