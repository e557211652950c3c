"""A node is one host's part in one run. It keeps torchrun going for as long as it has its place."""

import asyncio
import logging
import os
import signal
import sys
import tempfile
from asyncio.subprocess import Process
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from groupmesh.errors import GroupmeshError, UserError
from groupmesh.memory.advice import KILLED, trainer_advice
from groupmesh.process import heartbeat, run_logs
from groupmesh.process.tether import python_module, tethered, tethered_by_launcher
from groupmesh_trainer.elastic.engines import OwnEngines
from groupmesh_trainer.elastic.place import Place, Site
from groupmesh_trainer.elastic.standby import RANK, Orders

log = logging.getLogger(__name__)
# torchrun ends a failure with about 25 lines of its own, and the cause comes before them.
_LOG_LINES = 50


async def start_torchrun(site: Site, ranks: int, environment: Mapping[str, str]) -> Process:
    """Starts it and its ranks on standby."""
    return await asyncio.create_subprocess_exec(
        *tethered(*python_module("groupmesh_trainer.elastic.torchrun", str(ranks))),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env={
            **_interface_variables(site.local_address),
            **os.environ,
            **environment,
            # Ranks meet through the coordinator too, so no store listens on any node.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        },
    )


class Node:
    def __init__(self, place: Place, on_standby: Process | None = None) -> None:
        self._on_standby = on_standby
        self._place, self._site, self._config = place, place.site, place.config
        self._engines: OwnEngines | None = None
        self._tail: deque[bytes] = deque(maxlen=_LOG_LINES)
        self._silences: defaultdict[int, heartbeat.Silence] = defaultdict(heartbeat.Silence)
        self._first_ranks: set[int] = set()

    async def take_part(self) -> None:
        """Runs torchrun until this host loses its place. If cancelled, it lets the ranks save."""
        with tempfile.TemporaryDirectory(
            prefix="groupmesh-", dir=self._site.scratch, ignore_cleanup_errors=True
        ) as scratch:
            try:
                await self._start_engines(Path(scratch))
                while await self._launch_once(Path(scratch)):
                    log.warning("torchrun has ended, and starts again")
                    self._place.starts += 1
                    await asyncio.sleep(0.5)
            except GroupmeshError as error:  # Its engines cannot start, or die again and again.
                await self._place.give_up(str(error), isinstance(error, UserError))
            finally:
                if self._engines:
                    self._engines.supervisor.stop_all()

    async def _start_engines(self, scratch: Path) -> None:
        if self._place.needs_engines:
            self._engines = OwnEngines(self._config, self._site.local_address, scratch)
            while self._engines.hold_up_ranks() and await self._has_place():
                await asyncio.sleep(0.5)

    async def _launch_once(self, scratch: Path) -> bool:
        """Runs torchrun once, and returns whether it ended while the run goes on."""
        own_beats = scratch / "torchrun"
        own_beats.unlink(missing_ok=True)
        process = self._on_standby or await start_torchrun(
            self._site,
            self._config.trainer.processes,
            self._engines.rank_environment if self._engines else {},
        )
        self._on_standby = None
        environment = {
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(self._config.recovery.save_deadline),
            heartbeat.VARIABLE: str(own_beats),
        }
        assert process.stdin and process.stdout
        process.stdin.write(Orders(self._arguments(scratch), environment).encode())
        relaying = asyncio.create_task(self._relay(process.stdout))
        watching = asyncio.create_task(self._watch(process.pid, own_beats, scratch))
        try:
            while await self._has_place():
                if self._place.is_spent:
                    await self._give_up()
                elif process.returncode is not None:
                    return True
                else:
                    await asyncio.wait([relaying], timeout=0.5)
            return False
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                process.terminate()
            await asyncio.wait([relaying], timeout=self._config.recovery.save_deadline + 2)
            raise
        finally:
            watching.cancel()
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _has_place(self) -> bool:
        if not (engines := self._engines):
            return await self._place.keep()
        engines.supervisor.check()
        return await self._place.keep(engine_ports=engines.ports, engine_token=engines.token)

    async def _give_up(self) -> None:
        ending = b"\n".join(self._tail).decode(errors="replace")
        error = f"the trainer died again and again, with no new step. The end of its log:\n{ending}"
        if "SIGKILL" in ending:
            error += f"\n{KILLED} {trainer_advice(self._config)}"
        await self._place.give_up(error)

    async def _watch(self, torchrun: int, own_beats: Path, scratch: Path) -> None:
        """Kills frozen processes. A rank beats in a file named after its local rank and its pid."""
        deadline = self._config.recovery.deadline
        while True:
            await asyncio.sleep(heartbeat.SECONDS)
            watched = {torchrun: ("torchrun", own_beats)}
            for path in scratch.glob("rank-*"):
                _, rank, pid = path.name.split("-")
                if rank == "0" and int(pid) not in self._first_ranks:
                    self._first_ranks.add(int(pid))
                    self._place.starts += 1
                if _is_child(int(pid), torchrun):
                    watched[int(pid)] = f"local rank {rank}", path
                else:
                    path.unlink()
            for process, (name, path) in watched.items():
                if self._silences[process].after(heartbeat.sign_of_life(process, path)) > deadline:
                    log.error("%s has been frozen for %g s, and is replaced", name, deadline)
                    with suppress(ProcessLookupError):
                        os.kill(process, signal.SIGKILL)

    async def _relay(self, output: asyncio.StreamReader) -> None:
        tail = self._tail
        while chunk := await output.read(2**16):
            with suppress(OSError):  # A full disk is for the ranks to report.
                sys.stderr.buffer.write(chunk)
                sys.stderr.flush()
            lines = ((tail.pop() if tail else b"") + chunk)[-(2**16) :].split(b"\n")
            tail.extend(lines)
            shown = (line.decode(errors="replace") for line in lines[:-1] if b"DEBUG" not in line)
            run_logs.note(self._place.run.name, "trainer", shown)

    def _arguments(self, scratch: Path) -> list[str]:
        site, run, settings = self._site, self._place.run, self._config.trainer
        rank = python_module(
            RANK,
            f"--coordinator={site.coordinator}",
            f"--gateway={site.gateway}",
            f"--agent-loop={site.agent_loop}",
            f"--reward={site.reward}",
            f"--run={run.name}",
            f"--directory={run.directory}",
            f"--heartbeats={scratch}",
            *["--own-engines"] * self._place.needs_engines,
        )
        return [
            f"--nnodes={settings.min_nodes}:{settings.max_nodes}",
            f"--nproc-per-node={settings.processes}",
            "--rdzv-backend=groupmesh",
            f"--rdzv-endpoint={site.coordinator}",
            f"--rdzv-conf=run={run.name},silence={int(self._config.recovery.deadline / 30)}",
            f"--rdzv-id={self._place.launch}",
            f"--max-restarts={2**30}",  # We count them, since only those in a row matter.
            f"--log-dir={scratch}",
            f"--local-addr={site.local_address}",
            "--monitor-interval=0.5",
            "--no-python",
            "--",
            *tethered_by_launcher(*rank),
        ]


def _interface_variables(address: str) -> dict[str, str]:
    """Names the address's network interface for Gloo and NCCL. Gloo would use what the host's name
    resolves to, which is often loopback, and NCCL would choose an interface itself."""
    if address == "127.0.0.1":  # The default, which says nothing about the network.
        return {}
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return {}


def _is_child(pid: int, parent: int) -> bool:
    try:
        return psutil.Process(pid).ppid() == parent
    except psutil.Error:
        return False
