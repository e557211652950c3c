"""Which processes make up a local mesh, and how each is told about the others."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from groupmesh.config import Config
from groupmesh.config.rewards import RewardSettings
from groupmesh.local.ports import Ports, is_listening
from groupmesh.local.redis_server import configure_redis
from groupmesh.local.supervisor import Supervisor
from groupmesh.tether import python_module

_ROLES = ("redis", "coordinator", "gateway", "agent_loop", "reward")
# By default glibc hands each freed tensor back to the kernel, and faults the next one in page by
# page. These keep the memory for reuse.
_KEEP_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Private to this user, and gone afterwards."""
    with tempfile.TemporaryDirectory(prefix="groupmesh-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


class Mesh:
    """With `queues`, workers also serve a coordinator. Without, they only answer calls."""

    def __init__(self, scratch: Path, logs: Path, *, queues: bool) -> None:
        self._scratch = scratch
        self._ports = Ports()
        self.supervisor = Supervisor(logs)
        self.address = {role: self._ports.reserve() for role in _ROLES}
        self._queues = [f"--coordinator={self.address['coordinator']}"] if queues else []

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, *exception: object) -> None:
        self.supervisor.stop_all()
        self._ports.release()

    def wait_for(self, *roles: str) -> None:
        self.supervisor.wait_until(lambda: all(is_listening(self.address[r]) for r in roles))

    def start_reward(self, settings: RewardSettings) -> None:
        """It listens only once every scorer has loaded."""
        debugging = settings.scoring.workers == 0
        # A lease cannot be renewed from a breakpoint.
        lease = ["--lease-seconds=3600"] if debugging else []
        command = self._service("reward", *self._worker_arguments("reward", settings), *lease)
        self.supervisor.start("reward", command, on_terminal=debugging)

    def check_plugins(self, config: Config) -> None:
        if config.algorithm.plugins:
            path = self._config_file("plugins", config)
            self.supervisor.run_to_end("plugins", python_module("groupmesh_trainer.plugins", path))

    def start_sampling(self, config: Config) -> None:
        """The engines, the gateway and the agent loop."""
        replicas, path = config.engine.replicas, self._config_file("engine", config)
        engines = [f"engine-{n}" for n in range(replicas)] if replicas > 1 else ["engine"]
        for device, name in enumerate(engines):
            self.address[name] = self._ports.reserve()
            command = python_module(
                "groupmesh_services.engine",
                f"--listen={self.address[name]}",
                f"--config={path}",
                f"--device={device}",
            )
            self.supervisor.start(name, command, self._torch_environment(config, replicas))
        addresses = [self.address[name] for name in engines]
        self.supervisor.start("gateway", self._service("gateway", "--engines", *addresses))
        arguments = self._worker_arguments("agent_loop", config)
        self.supervisor.start("agent_loop", self._service("agent_loop", *arguments))

    def start_coordinator(self, redis_data: Path) -> None:
        command, url = configure_redis(self.address["redis"], redis_data, self._scratch)
        self.supervisor.start("redis", command)
        environment = {"GROUPMESH_REDIS_URL": url}
        self.supervisor.start("coordinator", self._service("coordinator"), environment)

    def start_trainer(self, config: Config) -> None:
        command = python_module(
            "groupmesh_trainer",
            *self._queues,
            f"--agent-loop={self.address['agent_loop']}",
            f"--reward={self.address['reward']}",
            f"--scratch={self._scratch}",
        )
        loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
        environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        environment |= self._torch_environment(config, config.trainer.processes)
        self.supervisor.start("trainer", command, environment)

    def _torch_environment(self, config: Config, processes: int) -> dict[str, str]:
        """Engines and ranks take turns with every core, unless sampling runs ahead. Torch slows
        several times over when its threads have to share cores."""
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
        if self._queues and config.rollout.max_staleness:
            cores //= 2
        threads = str(max(cores // processes, 1))
        defaults = {"OMP_NUM_THREADS": threads, **_KEEP_MEMORY}
        return {name: os.environ.get(name, value) for name, value in defaults.items()}

    def _service(self, role: str, *arguments: str) -> list[str]:
        listen = f"--listen={self.address[role]}"
        return python_module(f"groupmesh_services.{role}", listen, *arguments)

    def _worker_arguments(self, role: str, config: RewardSettings) -> list[str]:
        path = self._config_file(role, config)
        return [f"--config={path}", f"--gateway={self.address['gateway']}", *self._queues]

    def _config_file(self, role: str, config: RewardSettings) -> str:
        path = self._scratch / f"{role}.json"
        path.write_text(config.model_dump_json(), encoding="utf-8")
        return str(path)
