"""`make check-deploy` installs the tools that these need, and runs them."""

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


def manifests(overlay):
    return list(yaml.safe_load_all(run("kubectl", "kustomize", ROOT / "k8s" / overlay).stdout))


@pytest.fixture
def processes(tmp_path):
    supervisor, ports = Supervisor(tmp_path), Ports()
    supervisor.reserve = ports.reserve
    yield supervisor
    supervisor.stop_all()
    ports.release()
