"""Which processes make up a local mesh, and how each is told about the others."""

import json
import logging
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from groupmesh.config import Config
from groupmesh.config.rewards import RewardSettings
from groupmesh.config.schema import Recovery
from groupmesh.config.shared_engine import teacher_config
from groupmesh.config.tools import BUILT_IN as BUILT_IN_TOOLS
from groupmesh.local.ports import Ports, is_listening
from groupmesh.local.redis_server import configure_redis
from groupmesh.local.supervisor import Supervisor
from groupmesh.memory.sizing import unset_limits
from groupmesh.process import hardware
from groupmesh.process.entry import LOG_LEVEL
from groupmesh.process.standby import RELEASED
from groupmesh.process.tether import python_module
from groupmesh.rpc import credentials

log = logging.getLogger(__name__)
_QUIET_SECONDS = 2
_AWAITED = {
    "reward": "the reward to load",
    "agent_loop": "the agents and tools to load",
    "engine": "the engine to load the model",
    "teacher": "the teacher to load",
    "tinker": "the shared trainer to load the model",
}
_ROLES = ("redis", "coordinator", "gateway", "http", "reward")
# By default glibc hands each freed tensor back to the kernel, and faults the next one in page by
# page. These keep the memory for reuse.
KEEP_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}
_ON_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if os.uname().sysname == "Linux" else "lo0"
)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Makes a folder that is private to this user, and removes it afterwards."""
    with tempfile.TemporaryDirectory(prefix="groupmesh-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _half_the_cores() -> dict[str, str]:
    """On a shared mesh, teams train while the engine samples."""
    return {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(hardware.cores() // 2, 1)))
    }


def _names(role: str, count: int) -> list[str]:
    return [role] if count == 1 else [f"{role}-{n}" for n in range(count)]


class Mesh:
    """With `queues`, workers also serve a coordinator. Without, they only answer calls."""

    def __init__(
        self,
        scratch: Path,
        logs: Path,
        *,
        queues: bool,
        token: str = "",
        addresses: Mapping[str, str] | None = None,
        metrics: bool = False,
    ) -> None:
        """Roles without `addresses` take any port. With `metrics`, every server has /metrics."""
        self._scratch = scratch
        self._ports = Ports()
        self.supervisor = Supervisor(logs, scratch)
        # Other users of this machine can reach loopback too.
        self.token = token or credentials.new_token()
        self.address = {role: self._ports.reserve() for role in _ROLES} | {**(addresses or {})}
        self.metrics_address = {"gateway": self.address["http"]}
        self._all_metrics = metrics
        self._queues = [f"--coordinator={self.address['coordinator']}"] if queues else []
        self.has_queues = queues
        self.base_url = f"http://{self.address['http']}/v1"
        self.tinker_url: str | None = None
        self.engines: list[str] = []
        self._trainers: list[str] = []

    def __enter__(self) -> "Mesh":
        """This process and its children use this mesh's token, and not those for another."""
        theirs = [
            name for name in os.environ if name.startswith((credentials.TOKEN, "GROUPMESH_TLS_"))
        ]
        self._set_aside = {name: os.environ.pop(name) for name in theirs}
        os.environ[credentials.TOKEN] = self.token
        return self

    def __exit__(self, *exception: object) -> None:
        self.supervisor.stop_all()
        self._ports.release()
        del os.environ[credentials.TOKEN]
        os.environ.update(self._set_aside)

    @contextmanager
    def noted_in(self, path: Path) -> Iterator[None]:
        """Writes the file by which this user's other programs find the mesh while it runs."""
        note = {role: self.address[role] for role in ("coordinator", "gateway", "agent_loop")}
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(note | {"base_url": self.base_url, "token": self.token}, draft)
        os.replace(draft.name, path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)

    def wait_for(self, *roles: str) -> None:
        addresses = [address for role in roles for address in self.address[role].split(",")]
        patient_until = time.monotonic() + _QUIET_SECONDS

        def is_up() -> bool:
            return all(map(is_listening, addresses))

        self.supervisor.wait_until(lambda: is_up() or time.monotonic() > patient_until)
        if not is_up():
            kinds = dict.fromkeys(role.rpartition(".")[2].partition("-")[0] for role in roles)
            log.info("Waiting for %s", ", and ".join(_AWAITED.get(k, f"the {k}") for k in kinds))
            self.supervisor.wait_until(is_up)

    def start_reward(self, settings: RewardSettings) -> None:
        """Starts the reward service, which listens only once every scorer has loaded."""
        debugging = settings.scoring.workers == 0
        # A lease cannot be renewed from a breakpoint.
        lease = ["--lease-seconds=3600"] if debugging else []
        command = self._service(
            "reward", "reward", *self._worker_arguments("reward", settings), *lease
        )
        quiet = {LOG_LEVEL: "WARNING"} if debugging else {}
        self.supervisor.start("reward", command, quiet, on_terminal=debugging)

    def check_plugins(self, config: Config) -> None:
        if config.algorithm.plugins:
            path = self._config_file("plugins", config)
            self.supervisor.run_to_end("plugins", python_module("groupmesh_trainer.plugins", path))

    def start_agents(self, config: Config) -> None:
        """Starts the agent loops, which listen only once every agent and tool has loaded."""
        rollout = config.rollout
        window = rollout.prompts_per_step * (rollout.max_staleness + 1)
        arguments = self._worker_arguments("agent_loop", config)
        arguments += [f"--capacity={math.ceil(window / rollout.workers)}"]
        if not rollout.agents and all(entry.name in BUILT_IN_TOOLS for entry in config.tools):
            arguments += ["--no-torch"]
        for name in (names := self._place_agents(config)):
            report = [f"--report={self._scratch / 'agents.json'}"] if name == names[0] else []
            self.supervisor.start(name, self._service("agent_loop", name, *arguments, *report))

    def _place_agents(self, config: Config) -> list[str]:
        names = _names("agent_loop", config.rollout.workers)
        if "agent_loop" not in self.address:
            self.address |= {name: self._ports.reserve() for name in names}
            self.address["agent_loop"] = ",".join(self.address[name] for name in names)
        return names

    def agents(self) -> dict[str, int]:
        """Returns the agents' names, and the tokens that each adds to a prompt."""
        self.wait_for("agent_loop")
        report: dict[str, int] = json.loads((self._scratch / "agents.json").read_bytes())
        return report

    def start_engines(self, config: Config, *arguments: str, teachers: Sequence[str] = ()) -> None:
        """Starts the engines, one more for each of `teachers`, and the gateway."""
        count = hardware.engine_count(config.engine)
        configs = dict.fromkeys(_names("engine", count), config)
        for name, model in zip(_names("teacher", len(teachers)), teachers, strict=True):
            configs[name] = teacher_config(config, model, count + len(teachers))
        names = self.engines = list(configs)
        for index, (name, own) in enumerate(configs.items()):
            self._config_file(name, own, {"engine": unset_limits(own.engine)})
            if name not in self.address:
                self._start_engine(config, name, index, *arguments)
        if names:
            timeout = f"--check-timeout={max(config.recovery.deadline / 6, 2)}"
            engines = [f"--model={config.model}"] if teachers else []
            engines += ["--engines", *(self.address[name] for name in names)]
            command = self._service("gateway", "gateway", timeout, *self._queues, *engines)
            self.supervisor.start("gateway", command)

    def _start_engine(self, config: Config, name: str, index: int, *arguments: str) -> None:
        self.address[name] = self._ports.reserve()
        own = f"--config={self._config_path(name)}", f"--index={index}", *arguments
        environment = self._torch_environment(config, hardware.engine_count(config.engine))
        self.supervisor.start(name, self._service("engine", name, *own), environment)

    def start_standby(self, config: Config) -> None:
        """Starts what imports torch, to do so while the run is checked. Trainers then wait for
        `release_trainers`, and engines for `start_engines`. They touch no weights and no GPU."""
        self._place_agents(config)
        for node in range(config.trainer.max_nodes):
            self.start_trainer(config, node, f"--standby={config.trainer.processes}")
        if config.needs_engine and hardware.engine_kind(config.engine) == "builtin":
            for index, name in enumerate(_names("engine", hardware.engine_count(config.engine))):
                self._start_engine(config, name, index, "--standby")

    def release_trainers(self) -> None:
        (self._scratch / RELEASED).touch()

    def start_coordinator(self, redis_data: Path, *arguments: str) -> None:
        command, url = configure_redis(self.address["redis"], redis_data, self._scratch)
        self.supervisor.start("redis", command)
        command = self._service("coordinator", "coordinator", *arguments)
        self.supervisor.start("coordinator", command, {"GROUPMESH_REDIS_URL": url})

    def start_trainer(self, config: Config, node: int, *arguments: str) -> None:
        nodes, processes = config.trainer.max_nodes, config.trainer.processes
        environment = self._torch_environment(config, nodes * processes)
        if gpus := hardware.gpu_ids()[::-1]:
            own = gpus[node * processes :][:processes] or gpus
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        self._trainers.append(name := _names("trainer", nodes)[node])
        command = self._host("agent_loop", "reward", *arguments)
        self.supervisor.start(name, command, environment | _ON_LOOPBACK)

    def start_shared_trainer(self, arguments: Sequence[str], gpus: list[str]) -> None:
        """Starts it with Tinker's API. Hosts that are started later use it."""
        for name in ("shared_trainer", "tinker"):
            self.address[name] = self._ports.reserve()
        http = self.metrics_address["tinker"] = (
            self.address.get("tinker_http") or self._ports.reserve()
        )
        self.tinker_url = f"http://{http}"
        environment = (
            KEEP_MEMORY | _half_the_cores() | ({"CUDA_VISIBLE_DEVICES": gpus[0]} if gpus else {})
        )
        places = self._places("shared_trainer")
        command = python_module("groupmesh_trainer.shared", *places, *self._queues, *arguments)
        self.supervisor.start("shared_trainer", command, environment)
        others = f"--gateway={self.address['gateway']}", *self._queues, *self._shared_trainer()
        self.supervisor.start("tinker", self._service("tinker", "tinker", *others))

    def _shared_trainer(self) -> list[str]:
        return [f"--shared-trainer={at}"] if (at := self.address.get("shared_trainer")) else []

    def start_team(self, team: str, environment: dict[str, str], gpus: list[str]) -> None:
        """Workers and a trainer host that take whatever runs the team submits. They run its code,
        so no death of theirs may end the mesh for the other teams."""
        if gpus:
            environment = environment | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        start = partial(self.supervisor.start, essential=False)
        for role in ("agent_loop", "reward"):
            self.address[name := f"{team}.{role}"] = self._ports.reserve()
            arguments = f"--team={team}", f"--gateway={self.address['gateway']}", *self._queues
            start(name, self._service(role, name, *arguments), environment)
        self._trainers.append(name := f"{team}.trainer")
        self.metrics_address[name] = self._ports.reserve()
        own = f"--team={team}", f"--http={self.metrics_address[name]}", *self._shared_trainer()
        command = self._host(f"{team}.agent_loop", f"{team}.reward", *own)
        start(name, command, environment | _ON_LOOPBACK | _half_the_cores())

    def stop_trainers(self) -> None:
        """The ranks save first, and then torchrun and the host each need a moment to end."""
        recovery = self.supervisor.recovery or Recovery()
        self.supervisor.stop(self._trainers, recovery.save_deadline + 5)

    def _host(self, agent_loop: str, reward: str, *arguments: str) -> list[str]:
        return python_module(
            "groupmesh_trainer",
            *self._queues,
            f"--gateway={self.address['gateway']}",
            f"--agent-loop={self.address[agent_loop]}",
            f"--reward={self.address[reward]}",
            f"--scratch={self._scratch}",
            *arguments,
        )

    def _torch_environment(self, config: Config, processes: int) -> dict[str, str]:
        """Engines and ranks take turns with every core, unless sampling runs ahead. Torch slows
        several times over when its threads have to share cores."""
        cores = hardware.cores()
        if self._queues and config.rollout.max_staleness:
            cores //= 2
        defaults = {"OMP_NUM_THREADS": str(max(cores // processes, 1)), **KEEP_MEMORY}
        return {name: os.environ.get(name, value) for name, value in defaults.items()}

    def _service(self, role: str, name: str, *arguments: str) -> list[str]:
        return python_module(f"groupmesh_services.{role}", *self._places(name), *arguments)

    def _places(self, name: str) -> list[str]:
        if self._all_metrics and name not in self.metrics_address:
            self.metrics_address[name] = self._ports.reserve()
        places = [f"--listen={self.address[name]}"]
        if http := self.metrics_address.get(name):
            places.append(f"--http={http}")
        return places

    def _worker_arguments(self, role: str, config: RewardSettings) -> list[str]:
        deadline = getattr(config, "recovery", Recovery()).deadline
        return [
            f"--config={self._config_file(role, config)}",
            f"--gateway={self.address['gateway']}",
            f"--lease-seconds={min(deadline / 2, 3600)}",
            *self._queues,
        ]

    def _config_file(self, role: str, config: RewardSettings, without: Any = None) -> str:
        draft = self._scratch / f"{role}.draft"  # An engine on standby reads it once it is there.
        draft.write_text(config.model_dump_json(exclude=without), encoding="utf-8")
        return str(draft.replace(self._config_path(role)))

    def _config_path(self, role: str) -> Path:
        return self._scratch / f"{role}.json"
