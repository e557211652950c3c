"""A real `groupmesh up`, whose two teams train on the shared trainer, with storage in MinIO."""

import json
import os
import subprocess
import time

import psutil

from groupmesh.client import Client
from groupmesh.errors import GroupmeshError
from groupmesh.local.ports import Ports
from groupmesh.v1.runs_pb2 import RUN_STATE_FAILED, RUN_STATE_SUCCEEDED
from tests.chaos import faults
from tests.support.commands import GROUPMESH, wait_for
from tests.support.minio import STORAGE, Minio

_ROLES = [role for role in faults.MODULES if role not in ("torchrun", "rank")]
FAULTS = [
    *((how, role) for how in ("kill", "freeze", "pause") for role in ("redis", *_ROLES)),
    ("kill", "shared_trainer"),
    ("kill_store", "minio"),
    ("kill_store", "minio"),
    ("pause_store", "minio"),
]


class MeshVictim(faults.Processes):
    def __init__(self, folder, model, chance):
        folder.mkdir()
        self._folder, self._chance, self._ports = folder, chance, Ports()
        self._store = Minio(folder, self._ports.reserve())
        recovery = f"recovery={{deadline: {faults.DEADLINE}, restarts: 1000}}"
        flags = f"--folder={folder}", f"--storage={STORAGE}", "--team=red", "--team=blue"
        settings = {"GROUPMESH_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
        with (folder / "stderr.txt").open("w") as errors:
            self._train = subprocess.Popen(
                [*GROUPMESH, "up", *flags, "--port=0", f"model={model}", "dtype=float32", recovery],
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | self._store.environment() | settings,
            )
        address, self._runs = json.loads(self._train.stdout.readline())["address"], {}
        for team, take in (("red", "in_order"), ("blue", "first_done")):
            client = Client(address, (folder / f"tokens/{team}.member").read_text().strip())
            self._runs[client] = faults.leisurely_project(folder / team, model, rollout__take=take)
            client.submit(self._runs[client].config, ["trainer.steps=1000000"], "main")

    def close(self):
        self._train.kill()
        self._train.communicate()
        self._store.kill()
        self._ports.release()

    @property
    def step(self):
        """Is each run's own."""
        while True:
            assert self._train.poll() is None, (self._folder / "stderr.txt").read_text()
            try:
                runs = [client.get("main") for client in self._runs]
            except GroupmeshError:
                continue
            assert all(run.state != RUN_STATE_FAILED for run in runs), [run.error for run in runs]
            return [run.step for run in runs]

    def wait_for_progress(self, reached):
        floors = reached or [0] * len(self._runs)
        wait_for(lambda: all(a > b + 2 for a, b in zip(self.step, floors, strict=True)))

    def kill_store(self, role):
        self._store.kill()
        time.sleep(self._chance.uniform(0, 2 * faults.DEADLINE))
        self._store.start()

    def pause_store(self, role):
        (process := psutil.Process(self._store.process.pid)).suspend()
        time.sleep(2 * faults.DEADLINE)
        process.resume()

    def finish(self, resume):
        """Cancels the runs, takes them to an end, and checks the promise on their downloads."""
        ends = [client.cancel("main").step + 3 for client in self._runs]
        for (client, project), steps in zip(self._runs.items(), ends, strict=True):
            logs = self._folder / "logs"
            for stage in ("agent_loop", "reward"):
                own = logs.glob(f"{project.folder.name}.{stage}*.log")
                faults.assert_no_group_was_replaced(own, steps - 3)
            client.submit(project.config, [f"trainer.steps={steps}"], "main")
            *_, run = client.watch("main")
            assert run.state == RUN_STATE_SUCCEEDED, run.error
            client.download("main", project.run)
            project.assert_accounted(steps)
            faults.assert_nothing_was_lost(project.lines("ledger"))
        return sum(ends)
