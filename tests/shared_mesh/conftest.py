"""One real `groupmesh up` with two teams, for all of these tests."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

from groupmesh.client import Client
from groupmesh.local.ports import Ports
from tests.support.collectors import collector
from tests.support.commands import GROUPMESH, Project, groupmesh
from tests.support.engines import VLLM, WIDE_HEADS
from tests.support.models import make_model


class SharedMesh:
    def __init__(self, folder, model, process, spans):
        self.folder, self.model, self.process, self.spans = folder, model, process, spans
        line = process.stdout.readline()
        assert line, (folder / "stderr.txt").read_text()
        vars(self).update(json.loads(line))

    def token(self, name):
        return (self.folder / "tokens" / name).read_text().strip()

    def client(self, team):
        return Client(self.address, self.token(f"{team}.member"))

    def command(self, who, *arguments, code=0):
        environment = os.environ | {
            "GROUPMESH_TOKEN": self.token(who),
            "GROUPMESH_ADDRESS": self.address,
        }
        return groupmesh(*arguments, code=code, env=environment)

    def find(self, *marks):
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if all(mark in " ".join(child.cmdline()) for mark in marks):
                    return child

    def address_of(self, role):
        arguments = self.find(f"groupmesh_services.{role}").cmdline()
        return next(a.removeprefix("--listen=") for a in arguments if a.startswith("--listen="))


@pytest.fixture(scope="package")
def mesh(tiny, tmp_path_factory):
    """On ports that are given to it, as they are by default. GROUPMESH_TEST_VLLM makes it vLLM."""
    ports = Ports()
    address, http = ports.reserve(), ports.reserve()
    flags = f"--port={address.split(':')[1]}", f"--http-port={http.split(':')[1]}"
    model = tiny()
    if VLLM:
        model = make_model(tmp_path_factory.mktemp("wide"), **WIDE_HEADS)
        flags += ("engine.kind=vllm", f"engine.command={VLLM}")
    with started(
        tmp_path_factory.mktemp("mesh"), model, "--team=red", "--team=blue", *flags
    ) as mesh:
        assert (mesh.address, mesh.base_url) == (address, f"http://{http}/v1")
        yield mesh
    ports.release()


@pytest.fixture
def seeing_mesh(tiny_vision, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("mesh"), tiny_vision("qwen2_5_vl")
    with started(folder, model, "--team=red", "--port=0") as mesh:
        yield mesh


@contextmanager
def started(folder, model, *flags):
    command = [*GROUPMESH, "up", f"--folder={folder}", *flags]
    with collector() as spans, (folder / "stderr.txt").open("w") as errors:
        settings = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": spans.url,
            "GROUPMESH_LOG_FORMAT": "json",
            "OMP_NUM_THREADS": "1",
        }
        process = subprocess.Popen(
            [*command, f"model={model}", "dtype=float32"],
            stdout=subprocess.PIPE,
            stderr=errors,
            env=os.environ | settings,
        )
        try:
            yield SharedMesh(folder, model, process, spans)
        finally:
            process.kill()
            process.communicate()


@pytest.fixture(scope="package")
def trained(mesh, tmp_path_factory):
    """Both teams have trained a run called `main`, at the same time."""
    project = Project(tmp_path_factory.mktemp("project"), mesh.model, trainer__steps=12)
    # Files that a mesh would not take lie beside the reward.
    (project.folder / ".pre-commit-config.yaml").touch()
    (project.folder / "{{template}}.py").touch()
    (project.folder / "moved.py").symlink_to("nowhere")
    assert (
        mesh.command("red.member", "runs", "submit", project.config, "--name=main").stdout
        == "teams/red/runs/main\n"
    )
    mesh.client("blue").submit(project.config, ["seed=1"], run_id="main")
    assert "step 12/12" in mesh.command("red.member", "runs", "watch", "main").stderr
    *_, blue = mesh.client("blue").watch("main")
    return {"red": mesh.client("red").get("main"), "blue": blue}
