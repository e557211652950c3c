"""Starts the mesh's processes, notices when one dies, and stops them all."""

import asyncio
import os
import subprocess
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from groupmesh.entry import ERROR_MARK
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.tether import kill_group, tethered

T = TypeVar("T")
_LOG_LINES = 20
_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "GRPC_VERBOSITY": "ERROR",
    # Children are only ever spawned, so gRPC need not prepare for a fork.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


@dataclass(frozen=True)
class _Child:
    process: subprocess.Popen[bytes]
    log: Path | None
    log_start: int


class Supervisor:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._children: dict[str, _Child] = {}

    def start(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        *,
        on_terminal: bool = False,
    ) -> None:
        """In a session of its own, so that Ctrl-C reaches only us and we choose the order."""
        self._logs.mkdir(exist_ok=True)
        log = None if on_terminal else self._logs / f"{name}.log"
        with ExitStack() as stack:
            file = stack.enter_context(log.open("ab")) if log else None
            log_start = file.tell() if file else 0
            process = subprocess.Popen(
                tethered(*command),
                stdin=subprocess.DEVNULL if file else None,
                stdout=file or 2,
                stderr=file,
                env={**_ENVIRONMENT, **os.environ, **(environment or {})},
                start_new_session=True,
            )
        self._children[name] = _Child(process, log, log_start)

    def run_to_end(self, name: str, command: Sequence[str]) -> None:
        self.start(name, command)
        if self._children[name].process.wait():
            raise self._death(name)
        del self._children[name]

    def check(self) -> None:
        """Raises if a process has ended."""
        for name, child in self._children.items():
            if child.process.poll() is not None:
                raise self._death(name)

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.check()
            time.sleep(0.05)

    def watch(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs the coroutine, unless a process dies first."""

        async def race() -> T:
            job = asyncio.create_task(work)
            while not (await asyncio.wait([job], timeout=0.25))[0]:
                self.check()
            return job.result()

        return asyncio.run(race())

    def stop(self, names: Sequence[str], grace_seconds: float) -> None:
        """SIGTERM, and after the grace, or on another Ctrl-C, SIGKILL."""
        processes = [self._children.pop(name).process for name in names if name in self._children]
        deadline = time.monotonic() + grace_seconds
        try:
            for process in processes:
                process.terminate()
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
        finally:
            for process in processes:
                kill_group(process.pid)
                process.wait()

    def stop_all(self) -> None:
        """Nothing is lost by haste: all that was accepted is on disk already."""
        self.stop(list(self._children), grace_seconds=1)

    def _death(self, name: str) -> GroupmeshError:
        child = self._children[name]
        code = child.process.returncode
        ending = ""
        if child.log:
            with child.log.open("rb") as file:
                file.seek(max(child.log_start, child.log.stat().st_size - 2**16))
                ending = file.read().decode(errors="replace").rstrip()
        if code == UserError.exit_code and (ERROR_MARK in ending or not child.log):
            return UserError(ending.rpartition(ERROR_MARK)[2] or f"the {name} service cannot start")
        how = f"signal {-code}" if code < 0 else f"exit code {code}"
        tail = "\n".join(ending.splitlines()[-_LOG_LINES:])
        shown = f" The end of {child.log}:\n{tail}" if child.log else ""
        return GroupmeshError(f"the {name} service died ({how}).{shown}")
