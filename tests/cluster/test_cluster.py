"""A mesh on hosts that share no disk, with TLS and MinIO, trains through what a cluster does."""

import json
import re
import sys
import time

import pytest

from tests.cluster.hosts import Network
from tests.support.commands import GROUPMESH, Project, groupmesh, wait_for
from tests.support.minio import STORAGE, Minio

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]
ADMIN = {"GROUPMESH_TOKEN": "gmadmin"}
DEADLINE = 6


class Cluster:
    def __init__(self, network, model):
        self.network, folder = network, network.folder
        store, self.control = network.add("store"), network.add("control")
        self.minio = Minio(folder, f"{store.address}:9000", store.enter, network.certificates)
        at, shared = self.control.address, ADMIN | self.minio.environment()
        self.coordinator, self.gateway = f"--coordinator={at}:7470", f"--gateway={at}:7471"
        self.control.start("redis", "redis-server", "--dir", network.disk, "--appendonly", "yes")
        redis = {"GROUPMESH_REDIS_URL": "redis://127.0.0.1:6379"}
        storage = f"--storage={STORAGE}"
        self.control.serve(
            "coordinator", f"--listen={at}:7470", storage, f"--models={model}", **shared, **redis
        )
        sampler = network.add("sampler")
        engine, settings = f"{sampler.address}:7472", (f"model={model}", "dtype=float32")
        sampler.serve("engine", f"--listen={engine}", storage, *settings, **shared)
        self.control.serve(
            "gateway", f"--listen={at}:7471", self.coordinator, "--engines", engine, **ADMIN
        )
        self.token = ADMIN
        self.command("teams", "set", "red")
        worker, member = (
            {"GROUPMESH_TOKEN": self.command("teams", "token", role, "--team=red").stdout.strip()}
            for role in ("worker", "member")
        )
        self.token, self.worker = member, worker | self.minio.environment("red")
        self.workers = network.add("workers")
        for role, port in (("agent-loop", 7473), ("reward", 7474)):
            flags = f"--listen={self.workers.address}:{port}", "--team=red", "--lease-seconds=5"
            self.workers.serve(role, *flags, self.coordinator, self.gateway, **self.worker)

    def command(self, *arguments, code=0):
        address = {"GROUPMESH_ADDRESS": f"{self.control.address}:7470"}
        return self.control.run(*GROUPMESH, *arguments, code=code, **self.token, **address)

    def add_trainer(self, name):
        host, at = self.network.add(name), self.workers.address
        flags = f"--agent-loop={at}:7473", f"--reward={at}:7474", f"--local-address={host.address}"
        host.serve("trainer", "--team=red", self.coordinator, self.gateway, *flags, **self.worker)
        return host

    def follow(self, run):
        address = f"--address={self.control.address}:7470"
        self._log = self.control.start(run, *GROUPMESH, "runs", "watch", run, address, **self.token)

    @property
    def step(self):
        return max(map(int, re.findall(r"step +(\d+)/", self._log.read_text())), default=0)

    def metrics(self, run):
        shown = json.loads(self.command("runs", "show", run).stdout)
        assert shown["state"] in ("RUN_STATE_PENDING", "RUN_STATE_RUNNING"), shown["error"]
        return shown["metrics"]

    def trains_on(self):
        """Waits for steps beyond any that could have been sampled, and returns the seconds."""
        started, reached = time.monotonic(), self.step
        wait_for(lambda: self.step > reached + 2, 240)
        return round(time.monotonic() - started)


@pytest.fixture
def cluster(tiny, tmp_path):
    network, made = Network(tmp_path), None
    try:
        yield (made := Cluster(network, tiny()))
    finally:
        if made:
            made.minio.kill()
        network.close()


@pytest.mark.parametrize("lora", [{}, None], ids=["an adapter", "all weights, sharded"])
def test_it_trains_through_a_lost_host_a_partition_and_an_outage_of_the_store(
    cluster, tiny, tmp_path, lora, record_property
):
    trainer = {"lora": lora, "shard": lora is None, "max_nodes": 2, "checkpoint_every": 3}
    project = Project(
        tmp_path / "project",
        tiny(),
        trainer=trainer | {"steps": 10**6},
        rollout__group_size=2,
        rollout__max_staleness=1,
        eval__every=5,
        recovery={"deadline": DEADLINE, "restarts": 100},
    )
    cluster.command("runs", "submit", project.config, "--name=main")
    cluster.follow("main")
    first, seconds = cluster.add_trainer("first"), {}
    cluster.trains_on()
    second = cluster.add_trainer("second")
    wait_for(lambda: cluster.metrics("main").get("ranks") == 2)
    cluster.trains_on()

    first.connect(False)
    seconds["a partition"] = cluster.trains_on()
    first.connect(True)
    wait_for(lambda: cluster.metrics("main").get("ranks") == 2, 240)

    cluster.minio.kill()
    time.sleep(3)
    paused = cluster.step
    time.sleep(3 * DEADLINE)
    assert cluster.step <= paused + 1
    cluster.minio.start()
    seconds["the store's return"] = cluster.trains_on()
    assert cluster.metrics("main")["ranks"] == 2

    # No disk that has held the run is left.
    first.lose()
    second.lose()
    cluster.add_trainer("third")
    seconds["two lost hosts"] = cluster.trains_on()

    cluster.command("runs", "cancel", "main")
    steps = cluster.step + 3
    cluster.command("runs", "submit", project.config, f"trainer.steps={steps}", "--name=main")
    cluster.command("runs", "watch", "main")
    cluster.command("runs", "download", "main", project.run)
    project.assert_accounted(steps)
    assert not [line for line in project.lines("ledger") if line["status"] == "failed"]
    assert (
        max(line["logprob_gap"] for line in project.lines("metrics") if not line["staleness_max"])
        < 1e-3
    )
    assert {*range(5, steps, 5)} <= {line["step"] for line in project.lines("eval")}
    assert len(list(project.run.glob("episodes/*"))) == steps
    groupmesh("export", project.run, tmp_path / "model")

    branch = "start_from=main", "trainer.steps=1", "trainer.max_nodes=1", "--name=branch"
    cluster.command("runs", "submit", project.config, *branch)
    cluster.command("runs", "watch", "branch")
    for run in ("main", "branch"):
        cluster.command("runs", "delete", run)
    assert not [key for key in cluster.minio.listed() if "/runs/" in key]
    record_property("figures", f"{steps} steps, each slot once. Seconds to train on: {seconds}")


def test_a_teams_credentials_reach_only_its_own_prefix(cluster):
    def attempt(call, code):
        program = f"from groupmesh.formats.object_store import *; at = path_of; {call}"
        return cluster.workers.run(sys.executable, "-c", program, code=code, **cluster.worker)

    write = "p = at('{}'); p.parent.mkdir(parents=True, exist_ok=True); p.touch(); push(p)"
    attempt(write.format(f"{STORAGE}/teams/red/note"), 0)
    for call in (
        write.format(f"{STORAGE}/teams/redder/note"),
        write.format(f"{STORAGE}/teams.json"),
        f"read_range(at('{STORAGE}/teams.json'), 0, 9)",
        f"children(at('{STORAGE}/teams'))",
    ):
        assert "the object store refuses" in attempt(call, 1).stderr
