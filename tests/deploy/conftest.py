"""`make check-deploy` installs the tools that these need, and runs them."""

import shutil
import subprocess

import pytest
import yaml

from groupmesh.local.ports import Ports
from groupmesh.local.supervisor import Supervisor
from tests.support.builders import ROOT


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
    return result


@pytest.fixture
def with_components(tmp_path):
    """Returns a copy of the overlays in which these components are listed, as a user would."""

    def copy(*names):
        folder = shutil.copytree(ROOT / "k8s", tmp_path / "k8s", dirs_exist_ok=True)
        text = (file := folder / "cpu/kustomization.yaml").read_text()
        listed = ", ".join(f"../{name}" for name in names)
        file.write_text(text.replace("components: []", f"components: [{listed}]"))
        return folder

    return copy


def manifests(overlay):
    return list(yaml.safe_load_all(run("kubectl", "kustomize", ROOT / "k8s" / overlay).stdout))


@pytest.fixture
def processes(tmp_path):
    supervisor, ports = Supervisor(tmp_path), Ports()
    supervisor.reserve = ports.reserve
    yield supervisor
    supervisor.stop_all()
    ports.release()
