import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.conftest import run
from tests.support.builders import ROOT
from tests.support.commands import Project, groupmesh

pytestmark = pytest.mark.long


def test_the_compose_file_is_valid_and_its_options_exist():
    secrets = os.environ | {"ADMIN_TOKEN": "a", "REDIS_PASSWORD": "b"}
    config = json.loads(
        run(
            "docker-compose",
            "-f",
            ROOT / "docker/compose.yaml",
            "config",
            "--format=json",
            env=secrets,
        ).stdout
    )
    for service in config["services"].values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        if (command := service.get("command") or [""])[0] == "serve":
            usage = groupmesh(*command[:2], "--help").stdout
            assert all(
                f"{option.partition('=')[0]} " in usage for option in command if option[:2] == "--"
            )


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_the_vllm_extra_resolves_with_the_gpu_images_pins(python, tmp_path, record_property):
    recipe = (ROOT / "docker/Dockerfile").read_text().partition("AS gpu")[2]
    unpinning = re.search(r"sed -i '(\S+)'", recipe)[1]
    extras = re.search(r"/source\[(.*)\]", recipe)[1].split(",")
    (tmp_path / "pins.txt").write_text(run("sed", unpinning, ROOT / "constraints.txt").stdout)
    resolved = run(
        *(sys.executable, "-m", "uv", "pip", "compile", ROOT / "pyproject.toml"),
        *(f"--extra={extra}" for extra in extras),
        f"--constraints={tmp_path}/pins.txt",
        f"--python-version={python}",
        "--python-platform=x86_64-manylinux_2_36",
    ).stdout
    chosen = re.findall(r"^(?:torch|transformers|vllm)==.*", resolved, re.MULTILINE)
    assert chosen[-1].startswith("vllm==0.36.")
    record_property("figures", ", ".join(chosen))


def debian_mirror():
    """The one that this machine uses."""
    listed = run("apt-get", "indextargets", "--format=$(REPO_URI) $(RELEASE)").stdout
    return re.search(r"^(\S+) [a-z]+$", listed, re.MULTILINE)[1]


@pytest.mark.timeout(1800)
def test_the_cpu_image_builds_and_trains_a_step_without_root(tiny, tmp_path, record_property):
    """With no registry: the base comes from debootstrap, and the wheels from this machine's pip."""
    buildah = [
        "buildah",
        f"--root={tmp_path}/images",
        f"--runroot={tmp_path}/state",
        "--storage-driver=vfs",
    ]
    root, wheels = tmp_path / "root", tmp_path / "wheels"
    run("debootstrap", "--variant=minbase", "bookworm", root, debian_mirror())
    for settings in Path("/etc/apt/apt.conf.d").glob("*"):
        if "Proxy" in settings.read_text():
            (root / "etc/apt/apt.conf.d" / settings.name).write_text(settings.read_text())
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "-c",
        "constraints.txt",
        "-w",
        wheels,
        ".[mcp,s3,vision]",
        "hatchling",
        "async-timeout",  # redis needs it on Debian's Python, which is older than ours.
        cwd=ROOT,
    )
    (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    base = run(*buildah, "from", "scratch").stdout.strip()
    run(*buildah, "add", base, root, "/")
    run(*buildah, "commit", "--rm", base, "base")
    build = [
        "bud",
        "--isolation=chroot",
        "--build-arg=BASE=localhost/base",
        f"--volume={wheels}:/wheels:ro",
    ]
    try:
        run(
            *buildah,
            *build,
            "--target=cpu",
            "--tag=groupmesh",
            "-f",
            "docker/Dockerfile",
            ".",
            cwd=ROOT,
        )
        container = run(*buildah, "from", "localhost/groupmesh").stdout.strip()
        project = Project(tmp_path / "project", "/model", trainer__steps=1)
        for path in (project.folder, *tiny().iterdir()):
            path.chmod(0o777)
        tiny().chmod(0o755)
        inside = [
            *buildah,
            "run",
            "--isolation=chroot",
            f"--volume={project.folder}:/project",
            f"--volume={tiny()}:/model:ro",
            container,
        ]
        assert run(*inside, "id", "-u").stdout == "10001\n"
        result = json.loads(run(*inside, "groupmesh", "train", "/project/config.yaml").stdout)
    finally:
        subprocess.run(["rm", "-rf", tmp_path / "images", root, wheels])
    assert result["step"] == 1 and result["grad_norm"] > 0
    assert "C compiler" not in (project.run / "logs/engine.log").read_text()
    record_property("figures", f"one step, reward {result['reward_mean']:.3f}")
