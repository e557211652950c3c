"""The engines that a host runs beside its ranks, for a mesh's run that trains all weights."""

import socket
from pathlib import Path

from groupmesh.config import Config
from groupmesh.formats.object_store import key_of, uri_of
from groupmesh.local.ports import is_listening
from groupmesh.local.supervisor import Supervisor
from groupmesh.process import hardware
from groupmesh.process.tether import python_module
from groupmesh.rpc import credentials


class OwnEngines:
    """Engines take the host's first GPUs, and ranks the last, as they do under `train`."""

    def __init__(self, config: Config, address: str, scratch: Path) -> None:
        self.token, self._address = credentials.new_token(), address
        self.ports = [_free_port(address) for _ in range(config.engine.replicas)]
        self.supervisor = Supervisor(scratch)
        self.supervisor.recovery = config.recovery
        gpus = ",".join(hardware.gpu_ids()[::-1])
        self.rank_environment = {"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}
        self._come_first = hardware.vllm_meets_ranks(config) or hardware.shares_gpu(config)
        # A stored config has every key. Those at their defaults are for the engine to size.
        defaults = config.engine.model_dump().keys() - config.engine.model_dump(
            exclude_defaults=True
        )
        (path := scratch / "engine.json").write_text(
            config.model_dump_json(exclude={"engine": defaults})
        )
        storage = Path(config.output_dir).parents[3]
        for index, port in enumerate(self.ports):
            command = python_module(
                "groupmesh_services.engine",
                f"--listen={address}:{port}",
                f"--config={path}",
                f"--index={index}",
                f"--storage={uri_of(storage) if key_of(storage) else storage}",
                "--of-one-run",
            )
            self.supervisor.start(f"engine-{index}", command, {credentials.TOKEN: self.token})

    def hold_up_ranks(self) -> bool:
        """Tells if the ranks must still wait, since the engines size themselves on their GPUs."""
        return self._come_first and not all(
            is_listening(f"{self._address}:{p}") for p in self.ports
        )


def _free_port(address: str) -> int:
    with socket.create_server((address, 0)) as holder:
        return int(holder.getsockname()[1])
