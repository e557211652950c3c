"""An operator's own tools, against `groupmesh up`."""

import json
import re
import urllib.parse
import urllib.request

import pytest
import yaml

from groupmesh.local.ports import is_listening
from tests.deploy.conftest import run
from tests.shared_mesh.conftest import started
from tests.support.builders import ROOT
from tests.support.commands import Project, wait_for
from tests.support.docs import blocks

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def training(tiny, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("operator") / "mesh").mkdir()
    with started(folder, tiny(), "--team=red", "--port=0") as mesh:
        project = Project(folder.with_name("project"), mesh.model, trainer__steps=10**6)
        mesh.client("red").submit(project.config, run_id="first")
        yield mesh


def test_the_docs_grpcurl_command_lists_the_run(training):
    (command,) = (block for block in blocks("teams.md", "bash") if block.startswith("grpcurl"))
    command = command.replace("127.0.0.1:7470", training.address)
    listed = json.loads(run("bash", "-c", command, cwd=training.folder.parent).stdout)
    assert [entry["name"] for entry in listed["runs"]] == ["teams/red/runs/first"]


def test_prometheus_has_data_for_every_panel_of_the_dashboard(training, processes, tmp_path):
    monitor = training.command("admin", "teams", "token", "monitor").stdout.strip()
    job = {
        "job_name": "groupmesh",
        "scrape_interval": "1s",
        "authorization": {"credentials": monitor},
        "file_sd_configs": [{"files": [str(training.folder / "prometheus.json")]}],
    }
    rules = ROOT / "k8s/alerts.yaml"
    (config := tmp_path / "prometheus.yml").write_text(
        json.dumps({"scrape_configs": [job], "rule_files": [str(rules)]})
    )
    address = processes.reserve()
    flags = f"--web.listen-address={address}", f"--storage.tsdb.path={tmp_path}/data"
    processes.start("prometheus", ["prometheus", f"--config.file={config}", *flags])
    processes.wait_until(lambda: is_listening(address))

    def values(query):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        try:
            found = json.load(urllib.request.urlopen(url))["data"]["result"]
        except urllib.error.HTTPError as error:
            assert error.code == 503  # It is still starting.
            return []
        return [series["value"][1] for series in found]

    for panel in json.loads((ROOT / "docker/grafana-dashboard.json").read_text())["panels"]:
        wait_for(lambda: set(values(panel["targets"][0]["expr"])) - {"NaN"})  # noqa: B023
    wait_for(lambda: values("up") == ["1"] * 8)
    for rule in yaml.safe_load(rules.read_text())["groups"][0]["rules"]:
        assert values(re.sub(r" (==|>) [0-9.]+$", "", rule["expr"])), rule["alert"]
